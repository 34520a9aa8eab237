//! Finds the GPUs that this process may use, and hands some of them to another.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    path::Path,
    process::{Command, Stdio},
};

use nvml_wrapper::{Device, Nvml};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
/// On AMD's GPUs this wins over CUDA's variable. Both choose among the GPUs that `ROCR` leaves.
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
/// Tells a worker that it was given GPUs. `gpu.py` reads this.
const GIVEN: &str = "UMBEL_GPUS";
/// WSL 2 has NVML here, where the dynamic linker may not look.
const NVML_OF_WSL: &str = "/usr/lib/wsl/lib/libnvidia-ml.so.1";
const AMD_DRIVER: &str = "/dev/kfd";
const AMD_NODES: &str = "/sys/class/kfd/kfd/topology/nodes";

/// One of NVIDIA's GPUs that this process may talk to.
struct Card {
    uuid: String,
    /// Set if MIG is on, with the UUIDs of its instances.
    instances: Option<Vec<String>>,
}

/// As `CUDA_VISIBLE_DEVICES` names them. `None` if no variable lists any and no driver has any.
pub(crate) fn find() -> Option<Vec<String>> {
    let listed = |variable| env::var(variable).ok().map(|list| visible(&list));
    let of_nvidia = || Some(names(cards_of_nvml().or_else(cards_of_nvidia_smi)?)).filter(has_any);
    let of_amd = || match listed(ROCR) {
        Some(left) => Some(numbered(left.len())),
        None => Some(numbered(amd_count(AMD_NODES.as_ref(), "/dev/dri".as_ref()))).filter(has_any),
    };
    let of_hip = listed(HIP).filter(|_| of_nvidia().is_none());
    of_hip.or_else(|| listed(CUDA)).or_else(of_nvidia).or_else(of_amd)
}

/// The variables with which a process sees only the GPUs in this list.
pub(crate) fn variables(list: &str) -> Vec<(&'static str, OsString)> {
    let mut variables = vec![(CUDA, list.into()), (GIVEN, list.into())];
    if [HIP, ROCR].iter().any(|name| env::var_os(name).is_some()) || Path::new(AMD_DRIVER).exists()
    {
        // Some releases of HIP take an empty list for all GPUs.
        variables.push((HIP, if list.is_empty() { "-1" } else { list }.into()));
    }
    variables
}

pub(crate) fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|index| index.to_string()).collect()
}

fn has_any<List: AsRef<[String]>>(names: &List) -> bool {
    !names.as_ref().is_empty()
}

/// CUDA stops at the first entry that names no device, such as `-1` or SLURM's `NoDevFiles`.
pub(crate) fn visible(list: &str) -> Vec<String> {
    let is_device = |entry: &&str| {
        entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-")
    };
    list.split(',').map(str::trim).take_while(is_device).map(Into::into).collect()
}

/// CUDA numbers only the GPUs that a process may use, so NVML's own numbers would not do in a device
/// cgroup. An instance of MIG has no number. Some libraries can read nothing but numbers.
fn names(cards: Vec<Card>) -> Vec<String> {
    match cards.iter().any(|card| card.instances.is_some()) {
        true => cards.into_iter().flat_map(|it| it.instances.unwrap_or(vec![it.uuid])).collect(),
        false => numbered(cards.len()),
    }
}

fn cards_of_nvml() -> Option<Vec<Card>> {
    let nvml = Nvml::init().or_else(|_| Nvml::builder().lib_path(NVML_OF_WSL.as_ref()).init());
    let nvml = nvml.ok()?;
    let instances = |device: &Device| {
        let places = 0..device.mig_device_count().unwrap_or(0);
        places.filter_map(|place| device.mig_device_by_index(place).ok()?.uuid().ok()).collect()
    };
    // NVML counts the GPUs that this process may not use, but gives no handle for them.
    let card = |index| {
        let device = nvml.device_by_index(index).ok()?;
        let has_mig = device.mig_mode().is_ok_and(|mode| mode.current != 0);
        Some(Card { uuid: device.uuid().ok()?, instances: has_mig.then(|| instances(&device)) })
    };
    Some((0..nvml.device_count().ok()?).filter_map(card).collect())
}

/// For hosts on which only NVIDIA's own program knows where NVML is.
fn cards_of_nvidia_smi() -> Option<Vec<Card>> {
    let output = Command::new("nvidia-smi").arg("-L").stdin(Stdio::null()).output().ok()?;
    Some(cards_in(&String::from_utf8_lossy(&output.stdout)))
}

fn cards_in(listing: &str) -> Vec<Card> {
    let mut cards: Vec<Card> = Vec::new();
    for uuid in listing.lines().filter_map(|it| it.split_once("(UUID: ")?.1.strip_suffix(')')) {
        match cards.last_mut().filter(|_| uuid.starts_with("MIG-")) {
            Some(card) => card.instances.get_or_insert_default().push(uuid.to_owned()),
            None => cards.push(Card { uuid: uuid.to_owned(), instances: None }),
        }
    }
    cards
}

/// AMD's driver lists CPUs too. A device cgroup shows only when a GPU's file is opened.
fn amd_count(nodes: &Path, devices: &Path) -> usize {
    let is_usable = |node: fs::DirEntry| {
        let properties = fs::read_to_string(node.path().join("properties")).ok()?;
        let number = |name: &str| -> Option<u32> {
            properties.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
        };
        number("simd_count ").filter(|&count| count > 0)?;
        let file = devices.join(format!("renderD{}", number("drm_render_minor ")?));
        File::options().read(true).write(true).open(file).ok()
    };
    fs::read_dir(nodes).into_iter().flatten().flatten().filter_map(is_usable).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_with_mig_gives_its_instances_in_the_place_of_itself() {
        let whole = "GPU 0: A100 (UUID: GPU-aa)\nGPU 1: A100 (UUID: GPU-bb)\n";
        assert_eq!(names(cards_in(whole)), ["0", "1"]);
        let split = "  MIG 3g.20gb Device 0: (UUID: MIG-1)\n  MIG 1g.5gb Device 1: (UUID: MIG-2)\n";
        assert_eq!(names(cards_in(&format!("{whole}{split}"))), ["GPU-aa", "MIG-1", "MIG-2"]);
        assert!(cards_in("No devices found.\n").is_empty());
    }

    #[test]
    fn only_amd_gpus_whose_device_opens_count() {
        let (nodes, devices) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        for (node, simds, minor) in [("0", 0, 0), ("1", 416, 128), ("2", 416, 129)] {
            fs::create_dir(nodes.path().join(node)).unwrap();
            let properties = format!("simd_count {simds}\ndrm_render_minor {minor}\n");
            fs::write(nodes.path().join(node).join("properties"), properties).unwrap();
        }
        for name in ["renderD0", "renderD129"] {
            fs::write(devices.path().join(name), "").unwrap();
        }
        assert_eq!(amd_count(nodes.path(), devices.path()), 1);
    }
}
