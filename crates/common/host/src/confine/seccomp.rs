//! The system calls that Landlock does not cover, on any kernel or on the one that is running.

use std::{collections::BTreeMap, env::consts::ARCH};

use libc::c_long;
use seccompiler::{
    BpfProgram, Error, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, apply_filter, sock_filter,
};

use super::{Boundary, Network, landlock::KernelSupport};

// These are the same on every architecture, and newer than some C libraries.
const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const REMOVEXATTRAT: c_long = 466;
const F_SETOWN_EX: i32 = 15;
const FIOSETOWN: i32 = 0x8901;
const SIOCSPGRP: i32 = 0x8902;
const AF_SMC: i32 = 43;
const SOCKET_TYPE_MASK: u64 = 0xf;

/// These change who may use a file, which need not be open. `shutil.copy` and installers call them
/// on their own files and cannot do with an error, so they succeed and do nothing.
const IGNORED: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    libc::SYS_fchmodat,
    FCHMODAT2,
    libc::SYS_fchownat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    SETXATTRAT,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    REMOVEXATTRAT,
];

/// An argument's place, and the test of its lower 32 bits.
type Test = (u8, SeccompCmpOp, u64);
/// A call is matched if all its tests hold.
type Match = (c_long, Vec<Test>);

fn is(argument: u8, value: i32) -> Test {
    (argument, SeccompCmpOp::Eq, value as u64)
}

fn is_not(argument: u8, value: i32) -> Test {
    (argument, SeccompCmpOp::Ne, value as u64)
}

fn refused(support: KernelSupport, boundary: &Boundary) -> Vec<Match> {
    let own = std::process::id() as i32;
    let mut calls = vec![
        // It would make calls where this filter does not see them.
        (libc::SYS_io_uring_setup, vec![]),
        // A lowered limit would stop the server's writes.
        (libc::SYS_prlimit64, vec![is_not(0, 0), is_not(0, own)]),
        // The user's keyring may hold Kerberos tickets.
        (libc::SYS_keyctl, vec![]),
        // This would type into the terminal that the app prints to.
        (libc::SYS_ioctl, vec![is(1, libc::TIOCSTI as i32)]),
    ];
    if boundary.network == Network::Closed {
        // Libraries ask netlink for the host's interfaces.
        calls.push((libc::SYS_socket, vec![is_not(0, libc::AF_UNIX), is_not(0, libc::AF_NETLINK)]));
    }
    if !boundary.closed_ports.is_empty() {
        // These reach a TCP port without the call that Landlock checks.
        let fast_open = libc::MSG_FASTOPEN as u64;
        let has_fast_open =
            |argument| vec![(argument, SeccompCmpOp::MaskedEq(fast_open), fast_open)];
        let is_stream = (1, SeccompCmpOp::MaskedEq(SOCKET_TYPE_MASK), libc::SOCK_STREAM as u64);
        calls.extend([
            (libc::SYS_socket, vec![is_stream, is_not(2, 0), is_not(2, libc::IPPROTO_TCP)]),
            (libc::SYS_socket, vec![is(0, AF_SMC)]),
            (libc::SYS_sendto, has_fast_open(3)),
            (libc::SYS_sendmsg, has_fast_open(2)),
            (libc::SYS_sendmmsg, has_fast_open(3)),
        ]);
    }
    if !support.signals {
        calls.extend([
            (libc::SYS_kill, vec![is_not(0, own), is_not(1, 0)]),
            (libc::SYS_pidfd_send_signal, vec![]),
            // The owner of a descriptor is sent signals about it.
            (libc::SYS_fcntl, vec![is(1, libc::F_SETOWN)]),
            (libc::SYS_fcntl, vec![is(1, F_SETOWN_EX)]),
            (libc::SYS_ioctl, vec![is(1, FIOSETOWN)]),
            (libc::SYS_ioctl, vec![is(1, SIOCSPGRP)]),
        ]);
        let directed = [
            libc::SYS_tkill,
            libc::SYS_tgkill,
            libc::SYS_rt_sigqueueinfo,
            libc::SYS_rt_tgsigqueueinfo,
        ];
        calls.extend(directed.map(|call| (call, vec![is_not(0, own)])));
    }
    if !support.unix_sockets {
        // Postgres, systemd and Docker all trust a local socket by its user. CUDA does not start
        // without a socket of packets, and none of those three has one.
        let has_type = |kind| (1, SeccompCmpOp::MaskedEq(SOCKET_TYPE_MASK), kind as u64);
        let kinds = [libc::SOCK_STREAM, libc::SOCK_DGRAM, libc::SOCK_RAW];
        calls.extend(
            kinds.map(|kind| (libc::SYS_socket, vec![is(0, libc::AF_UNIX), has_type(kind)])),
        );
        calls.extend(
            [libc::SOCK_DGRAM, libc::SOCK_RAW]
                .map(|kind| (libc::SYS_socketpair, vec![has_type(kind)])),
        );
    }
    calls
}

fn answer_with(errno: i32, calls: Vec<Match>) -> Result<(), Error> {
    let mut rules: BTreeMap<i64, Vec<SeccompRule>> = BTreeMap::new();
    for (call, tests) in calls {
        let rules = rules.entry(call).or_default();
        let tests = tests.into_iter().map(|(argument, test, value)| {
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)
        });
        let tests = tests.collect::<Result<Vec<_>, _>>()?;
        // A call that has no rule is always matched.
        if !tests.is_empty() {
            rules.push(SeccompRule::new(tests)?);
        }
    }
    let action = SeccompAction::Errno(errno as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, ARCH.try_into()?)?;
    apply_filter(&BpfProgram::try_from(filter)?)
}

/// On x86-64, each call has a second number with this bit set, for a 32-bit dialect.
fn refuse_x32() -> Result<(), Error> {
    const X32_BIT: u32 = 0x4000_0000;
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    apply_filter(&[
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JGE, X32_BIT, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ])
}

/// Applies to the calling thread and to all that it starts.
pub(super) fn restrict(support: KernelSupport, boundary: &Boundary) -> Result<(), Error> {
    refuse_x32()?;
    answer_with(0, IGNORED.iter().map(|&call| (call, Vec::new())).collect())?;
    answer_with(libc::EPERM, refused(support, boundary))
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, Permissions},
        io::ErrorKind,
        os::unix::{
            fs::PermissionsExt,
            net::{UnixDatagram, UnixStream},
        },
        process::{Command, Stdio},
    };

    use rustix::net::{AddressFamily, SocketType, socket};

    use super::*;

    #[test]
    fn an_older_kernel_is_made_up_for() {
        let mut other = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let confined = || {
            let old =
                KernelSupport { files: true, ports: false, signals: false, unix_sockets: false };
            restrict(old, &Boundary::default()).unwrap();
            assert_eq!(other.kill().unwrap_err().kind(), ErrorKind::PermissionDenied);
            assert_eq!(UnixStream::connect(&file).unwrap_err().kind(), ErrorKind::PermissionDenied);
            assert!(UnixDatagram::pair().is_err() && UnixStream::pair().is_ok());
            assert!(socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).is_ok());
            fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
        };
        std::thread::scope(|scope| scope.spawn(confined).join()).unwrap();
        assert_eq!(file.as_file().metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(other.wait().unwrap().success());
    }
}
