//! How many workers fit the memory of each GPU.

use std::collections::HashMap;

use crate::workers::worker::GpuMemory;

/// What is used beside PyTorch's tensors may be other processes', so at most this much of it is taken
/// for the worker's own CUDA context.
const MOST_CONTEXT_BYTES: u64 = 1 << 30;
/// A tenth stays free, for the ServerApp and for nodes that are larger than those so far.
const USED_TENTHS: u64 = 9;

#[derive(Default)]
pub(super) struct Room {
    /// The most that the tensors of one worker have taken.
    peak: u64,
    context: u64,
    /// By GPU, what its only worker could have had for tensors.
    available: HashMap<usize, u64>,
}

impl Room {
    pub fn note(&mut self, gpu: usize, memory: GpuMemory, is_alone: bool) {
        let GpuMemory { total, free, reserved, peak } = memory;
        self.peak = self.peak.max(peak);
        if is_alone {
            let available = free.saturating_add(reserved);
            self.available.insert(gpu, available);
            self.context = total.saturating_sub(available).min(MOST_CONTEXT_BYTES);
        }
    }

    /// With its context.
    pub fn bytes_of_one(&self) -> u64 {
        self.peak.saturating_add(self.context).max(1)
    }

    /// `None` until a worker has been measured alone.
    pub fn workers(&self) -> Option<usize> {
        let usable = self.available.values().min()? / 10 * USED_TENTHS;
        Some(1 + (usable.saturating_sub(self.peak) / self.bytes_of_one()) as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_message_and_the_fullest_gpu_decide() {
        let of = |free: u64, peak: u64| GpuMemory {
            total: 80 << 30,
            free: free << 30,
            reserved: peak << 30,
            peak: peak << 30,
        };
        let mut room = Room::default();
        room.note(0, of(1, 3), false);
        assert_eq!(room.workers(), None);
        room.note(0, of(76, 3), true);
        assert_eq!(room.workers(), Some(18));
        room.note(1, of(37, 3), true);
        assert_eq!(room.workers(), Some(9));
        room.note(0, of(1, 30), false);
        assert_eq!(room.workers(), Some(1));
    }
}
