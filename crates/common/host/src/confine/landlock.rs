//! The part of a confinement that Landlock enforces: files, ports, signals and sockets.
//!
//! Landlock also keeps a confined process from tracing any other, or reading its memory and variables.

use std::{
    fs,
    path::{Path, PathBuf},
};

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetError, Scope, path_beneath_rules,
};

use super::{Boundary, Extent};

/// The newest whose rights are all accounted for here.
const KNOWN: ABI = ABI::V9;

/// What the running kernel's Landlock can restrict.
#[derive(Clone, Copy)]
pub(super) struct KernelSupport {
    pub files: bool,
    pub ports: bool,
    pub signals: bool,
    pub unix_sockets: bool,
}

impl KernelSupport {
    pub fn of_kernel() -> Self {
        let strict = || Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        Self {
            files: strict().handle_access(AccessFs::Truncate).is_ok(),
            ports: strict().handle_access(AccessNet::ConnectTcp).is_ok(),
            signals: strict().scope(Scope::Signal).is_ok(),
            unix_sockets: strict().handle_access(AccessFs::ResolveUnix).is_ok(),
        }
    }
}

type PathGrant = (PathBuf, BitFlags<AccessFs>);

/// Landlock can only allow. So of a folder that holds something protected, each other entry is
/// allowed by itself.
fn grant(
    path: &Path,
    access: BitFlags<AccessFs>,
    protected: &[PathBuf],
    grants: &mut Vec<PathGrant>,
) {
    if protected.iter().any(|secret| secret == path) {
        return;
    }
    if !protected.iter().any(|secret| secret.starts_with(path)) {
        return grants.push((path.to_owned(), access));
    }
    // Python lists the folders that it imports from.
    grants.push((path.to_owned(), AccessFs::ReadDir.into()));
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
            grant(&entry.path(), access, protected, grants);
        }
    }
}

pub(super) fn restrict(boundary: &Boundary) -> Result<(), RulesetError> {
    let protected = boundary.resolve_protected();
    let all = AccessFs::from_all(KNOWN);
    let write = all & !(AccessFs::MakeBlock | AccessFs::MakeChar);
    let mut grants = Vec::new();
    for (paths, access) in
        [(&boundary.readable, AccessFs::from_read(KNOWN)), (&boundary.writable, write)]
    {
        for path in paths.iter().filter_map(|path| path.canonicalize().ok()) {
            grant(&path, access, &protected, &mut grants);
        }
    }

    let mut ruleset = Ruleset::default().handle_access(all)?;
    if boundary.extent == Extent::System {
        ruleset = ruleset.scope(Scope::from_all(KNOWN))?;
    }
    let closed = &boundary.closed_ports;
    if !closed.is_empty() {
        ruleset = ruleset.handle_access(AccessNet::ConnectTcp)?;
    }
    let mut rules = ruleset.create()?;
    for (path, access) in grants {
        rules = rules.add_rules(path_beneath_rules([path], access))?;
    }
    for port in (1..=u16::MAX).filter(|port| !closed.is_empty() && !closed.contains(port)) {
        rules = rules.add_rule(NetPort::new(port, AccessNet::ConnectTcp))?;
    }
    rules.restrict_self().map(drop)
}
