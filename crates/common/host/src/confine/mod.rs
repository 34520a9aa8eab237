//! Takes from a process all that lies outside a [`Boundary`], with Landlock and seccomp.

mod boundary;
mod command;
mod landlock;
mod mounts;
mod seccomp;

use std::{
    env, fs, io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use self::landlock::KernelSupport;
pub use self::{
    boundary::{Boundary, Extent, Hiding, Network, Remedies},
    command::{Preload, exec},
};

/// Programs, libraries, and what they read about the host.
const SYSTEM: &[&str] = &[
    "/bin",
    "/etc",
    "/etc/resolv.conf",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/opt/intel",
    "/opt/nvidia",
    "/opt/rocm",
    "/proc",
    "/sbin",
    "/sys",
    "/usr",
];
/// These hold lists of paths that programs load from.
const PATH_VARIABLES: &[&str] =
    &["PATH", "LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"];
/// The starts of the names in `/dev` that an app may use. A disk would give every file away.
const DEVICES: &[&str] =
    &["dri", "dxg", "full", "kfd", "null", "nvidia", "random", "shm", "urandom", "zero"];
/// What root needs to work with other users' files as it would anywhere. None undoes a mount.
const HARMLESS: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::IPC_LOCK)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_NICE);

/// CUDA's first start on a host has a setuid program make its devices, which a confined app cannot.
fn make_gpu_devices() {
    if Path::new("/proc/driver/nvidia").exists() && !Path::new("/dev/nvidia-uvm").exists() {
        let _ = Command::new("nvidia-modprobe").args(["-u", "-c=0"]).output();
    }
}

impl Boundary {
    /// What this host lacks to enforce it, if anything.
    pub fn missing_support(&self) -> Option<&'static str> {
        let support = KernelSupport::of_kernel();
        if !support.files {
            Some("Linux 6.2 or newer with Landlock enabled")
        } else if !support.ports && !self.closed_ports.is_empty() {
            Some("Linux 6.7 or newer, whose Landlock can close a port")
        } else {
            None
        }
    }

    /// Confines this process, which has one thread, and all that it starts from now on.
    fn enforce(mut self) -> io::Result<()> {
        if let Some(missing) = self.missing_support() {
            return Err(io::Error::other(format!("that needs {missing}")));
        }
        make_gpu_devices();
        let kept = match self.extent {
            Extent::System => {
                self.add_system();
                landlock::restrict(&self).map_err(io::Error::other)?;
                seccomp::restrict(KernelSupport::of_kernel(), &self).map_err(io::Error::other)?;
                CapabilitySet::empty()
            }
            Extent::Everything(hiding) => {
                let kept = capabilities(None)?.permitted & HARMLESS;
                if hiding == Hiding::Mounts {
                    mounts::cover(&self)?;
                    self.protected.clear();
                }
                self.writable.push("/".into());
                landlock::restrict(&self).map_err(io::Error::other)?;
                kept
            }
        };
        // Landlock has made sure that not even root gets the others back from running a program.
        let inheritable = CapabilitySet::empty();
        Ok(set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable },
        )?)
    }

    fn add_system(&mut self) {
        self.readable.extend(SYSTEM.iter().map(PathBuf::from));
        for list in PATH_VARIABLES.iter().filter_map(env::var_os) {
            self.readable.extend(env::split_paths(&list).filter(|path| path.is_absolute()));
        }
        let devices = fs::read_dir("/dev").into_iter().flatten().flatten().filter(|entry| {
            DEVICES.iter().any(|start| entry.file_name().as_bytes().starts_with(start.as_bytes()))
        });
        self.writable.extend(devices.map(|entry| entry.path()));
        // CUDA names its threads by writing there. This covers only the first process, so workers rely
        // on `is_refused_thread_name` in the library that they preload.
        self.writable.push("/proc/self/task".into());
        // What is not for everyone to read may be a secret of the server's user.
        let settings = walkdir::WalkDir::new("/etc").into_iter().flatten();
        let private = settings.filter(|entry| {
            entry.metadata().is_ok_and(|meta| meta.permissions().mode() & 0o004 == 0)
        });
        self.protected.extend(private.map(walkdir::DirEntry::into_path));
    }
}
