//! What a campaign's runs use goes into their fingerprint. A run that uses another version of a file
//! than its fingerprint has *strays*: it moves to a fingerprint that fits.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::{
    Campaigns, PointKey,
    fingerprint::disagreements,
    real_files::{Handling, Source},
};
use crate::{
    CampaignId, Coverage, FileName, Fingerprint, NodeId, PointStatus, Policy, RunId, RunRecord,
    Sighting, Sightings, Time, Versions, Writing, abridge,
};

const MOST_FILES: usize = 5000;
/// A data set in a shared folder adds files only while the fingerprint has fewer than this.
const MOST_FILES_WITH_SHARED: usize = 500;
const MOST_WRITTEN: usize = 1000;
const MOST_OVERWRITTEN: usize = 3;
const MOST_PACKAGES: usize = 2000;
const MOST_VERSIONS: usize = 8;
const MOST_TEXT_BYTES: usize = 1000;
const MOST_COPIED_BYTES: u64 = 64 << 20;
const TOO_MANY: &str = "it read more files than its fingerprint covers; list their folders under `inputs`, or under `shared` if they hold data that never changes";
const UNCOMPARED: &str = "it used more shared files than Umbel compares between runs; list the data set's folder under `inputs`";
/// With the run's id, it is a hash that no other run has. So the run gets a fingerprint of its own.
const SEVERAL: &str = "several in run";

/// One thing that a process of a run has done. `usage.py` writes these.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Use {
    Read {
        name: FileName,
        hash: String,
        #[serde(default)]
        is_shared: bool,
        /// The file has changed since the run began, in a place where the run itself can write.
        #[serde(default)]
        is_recent: bool,
    },
    /// The real file, and not a copy in the run's mirror.
    Wrote(FileName, Writing),
    /// A real file that the run has read, as it was before any write of the run.
    Found {
        name: FileName,
        /// There is none for a large file that the run had changed before it could be hashed.
        hash: Option<String>,
        /// Another run has written it since this one began.
        is_recent: bool,
    },
    /// What a real file holds since the run wrote it. There is no hash while the write goes on.
    Left(FileName, Option<String>),
    /// The hash of all of a large real file that the run has written, at the run's end.
    LeftWhole(FileName, String),
    /// The run has read a real file of its own after another run wrote over it.
    Overwritten(FileName),
    /// The process has read more real files than it tells of.
    Uncompared,
    /// The run has looked for a file that is there, but too far up for its mirror to show.
    Missed(FileName),
    Saw(Sighting),
    Imported {
        package: String,
        version: String,
    },
    /// The process has stopped hashing the files that it reads.
    TooMany,
    /// Flower's program has loaded the ClientApp from the copy that it installs.
    SharedCopy,
    /// The server hashes inputs itself, so no process can report one.
    #[serde(skip)]
    Input {
        pattern: String,
        hash: String,
    },
    /// Some of the run's code runs where Umbel cannot see what it uses.
    #[serde(skip)]
    Unseen,
    /// The run has completed. Runs beside it may have done so since its last report.
    #[serde(skip)]
    Completed,
}

/// Who tells what a run has used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Witness {
    Server,
    ServerApp,
    /// A real node or a group.
    Node(NodeId),
}

/// What the latest lineage of a point has used. Its fingerprint keeps that once it has completed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    files: BTreeMap<FileName, String>,
    inputs: BTreeMap<String, String>,
    real_files: BTreeMap<FileName, Handling>,
    /// The real files that it has read as another run left them, and changed.
    carried: BTreeSet<FileName>,
    /// A run may fail for lack of a file, so its fingerprint gets these only once it has completed.
    sightings: Sightings,
    packages: Versions,
    /// Those that have seen the app's own code being loaded, and so see what it uses.
    witnesses: BTreeSet<Witness>,
    has_unseen_code: bool,
    /// The fingerprint that the lineage began with, if it has left that.
    pub(super) strayed_from: Option<String>,
    /// Of a completed run: which of its fingerprint's `package_sets` it imported.
    package_set: Option<usize>,
}

/// Returns whether the run has now used two versions, and was not known to have.
fn note_hash<K: Ord>(hashes: &mut BTreeMap<K, String>, key: K, hash: String, run: RunId) -> bool {
    let known = hashes.entry(key).or_insert_with(|| hash.clone());
    let is_second = *known != hash && !known.starts_with(SEVERAL);
    if is_second {
        *known = format!("{SEVERAL} {run}");
    }
    is_second
}

impl Usage {
    /// Returns a warning for the run, if there is cause for one.
    fn add(
        &mut self,
        used: Use,
        witness: Witness,
        run: RunId,
        own: &mut Fingerprint,
    ) -> Option<String> {
        let changed = |name: String| format!("{name} changed while the run was using it");
        match used {
            Use::Read { name, hash, is_shared, is_recent } => {
                let is_new = !own.files.contains_key(&name) && !self.files.contains_key(&name);
                let count = own.files.len().max(self.files.len());
                let is_sound = name.is_plain() && hash.len() == 64;
                let is_left_out = is_recent || (is_shared && count >= MOST_FILES_WITH_SHARED);
                let is_own_work = self.real_files.get(&name).is_some_and(|it| it.writer.is_some());
                if !is_sound || is_own_work || (is_new && is_left_out) {
                    return None;
                }
                if is_new && count >= MOST_FILES {
                    self.has_unseen_code |= name.in_app().is_some();
                    return Some(TOO_MANY.to_owned());
                }
                self.witnesses.extend(name.in_app().map(|_| witness));
                self.sightings.add(Sighting::Present(name.clone()));
                own.shared.extend(is_shared.then(|| name.clone()));
                note_hash(&mut self.files, name.clone(), hash, run)
                    .then(|| changed(name.to_string()))
            }
            Use::Wrote(name, writing) => {
                if name.is_plain() && own.written.len() < MOST_WRITTEN {
                    let known = own.written.entry(name).or_insert(writing);
                    *known = writing.max(*known);
                }
                None
            }
            Use::Found { name, .. } | Use::Left(name, _)
                if self.real_files.len() >= MOST_FILES && !self.real_files.contains_key(&name) =>
            {
                Some(UNCOMPARED.to_owned())
            }
            Use::Uncompared => Some(UNCOMPARED.to_owned()),
            Use::Found { name, hash, is_recent } => {
                let handling = self.handling(name.clone(), hash.as_ref(), own)?;
                // What a later attempt finds is the lineage's own work.
                if handling.writer.is_some_and(|writer| writer != run) {
                    return None;
                }
                handling.is_read = true;
                let (hash, known) = (hash?, own.real_files.get(&name));
                let Some(first) = &mut handling.file.found else {
                    handling.find(hash, known, is_recent);
                    return None;
                };
                let is_second = *first != hash && !is_recent && handling.writer.is_none();
                is_second.then(|| *first = format!("{SEVERAL} {run}"))?;
                Some(changed(name.to_string()))
            }
            Use::LeftWhole(name, hash) => {
                self.handling(name, Some(&hash), own)?.file.whole = Some(hash.clone());
                None
            }
            Use::Overwritten(name) => {
                let text = format!("a run beside it wrote over {name} before it read that back");
                let fits = name.is_plain() && self.carried.len() < MOST_OVERWRITTEN;
                (fits && self.carried.insert(name)).then_some(text)
            }
            Use::Left(name, hash) => {
                let handling = self.handling(name.clone(), hash.as_ref(), own)?;
                handling.writer.get_or_insert(run);
                hash.into_iter().for_each(|hash| handling.file.leave(hash));
                // From here on it is compared with all that runs have read or left in it.
                let (read, earlier) = (self.files.remove(&name), own.files.remove(&name));
                if earlier.is_some() && earlier != read {
                    own.real_files.entry(name.clone()).or_default().found = earlier;
                }
                self.add(Use::Wrote(name, Writing::Created), witness, run, own)
            }
            Use::Missed(name) => name.is_plain().then(|| {
                format!("it looked for {name} in vain, which is too far above the working directory for its mirror; use an absolute path")
            }),
            Use::Saw(_) if self.sightings.is_full() => Some(TOO_MANY.to_owned()),
            Use::Saw(sighting) => {
                self.sightings.add(sighting);
                None
            }
            Use::Completed => None,
            Use::Imported { package, version } => {
                let fits = package.len() + version.len() <= MOST_TEXT_BYTES;
                if fits && self.packages.len() < MOST_PACKAGES {
                    let versions = self.packages.entry(package).or_default();
                    versions.extend((versions.len() < MOST_VERSIONS).then_some(version));
                }
                None
            }
            Use::TooMany => {
                self.has_unseen_code = true;
                Some(TOO_MANY.to_owned())
            }
            Use::Input { pattern, hash } => note_hash(&mut self.inputs, pattern.clone(), hash, run)
                .then(|| changed(format!("the input {pattern}"))),
            used @ (Use::Unseen | Use::SharedCopy) => {
                self.has_unseen_code = true;
                let text = "a ClientApp ran the copy of the app that all runs share";
                (used == Use::SharedCopy).then(|| text.to_owned())
            }
        }
    }

    /// Names what the run has used in another version than the fingerprint has.
    fn conflicts(&self, run: &RunRecord, with: &Fingerprint) -> Vec<String> {
        let files = disagreements(&self.files, &with.files).map(FileName::to_string);
        let inputs = disagreements(&self.inputs, &with.inputs);
        let app = (self.has_unseen_code && run.app.fab != with.fab).then(|| "the app".to_owned());
        let files: BTreeSet<_> = files.chain(self.edited(with).map(FileName::to_string)).collect();
        let inputs = inputs.map(|pattern| format!("the input {pattern}"));
        files.into_iter().chain(inputs).chain(app).collect()
    }

    /// The real files in which it has found what no run of the fingerprint had read or left.
    fn edited<'a>(&'a self, with: &'a Fingerprint) -> impl Iterator<Item = &'a FileName> {
        self.real_files.iter().filter_map(|(name, own)| {
            own.conflicts_with(with.real_files.get(name)?).then_some(name)
        })
    }

    fn handling(
        &mut self,
        name: FileName,
        hash: Option<&String>,
        own: &Fingerprint,
    ) -> Option<&mut Handling> {
        let has_room = self.real_files.len() < MOST_FILES || self.real_files.contains_key(&name);
        let is_sound = name.is_plain() && hash.is_none_or(|hash| hash.len() <= 64);
        // This is asked before the run's own write makes the file the runs' work.
        let source = if own.is_runs_work(&name) { Source::EarlierRun } else { Source::User };
        let new = Handling { source, ..Handling::default() };
        (has_room && is_sound).then(|| self.real_files.entry(name).or_insert(new))
    }

    /// The run has completed. Returns a warning for it, if it may have carried on from another run.
    fn settle_real_files(&mut self, own: &mut Fingerprint) -> Option<String> {
        let (mut taken, mut made) = (Vec::new(), Vec::new());
        for (name, handling) in &self.real_files {
            let known = own.real_files.get(name);
            self.carried.extend(handling.carries_on(known).then(|| name.clone()));
            if handling.is_from_other_run() {
                taken.push(name);
            } else if handling.writer.is_some() && known.is_none() {
                made.push(name);
            }
            // A file that is hashed whole and only read is compared as any other.
            let is_plain_input = self.files.contains_key(name) && !own.written.contains_key(name);
            let is_wanted = !is_plain_input && own.real_files.len() < MOST_WRITTEN;
            if is_wanted || own.real_files.contains_key(name) {
                handling.add_to(own.real_files.entry(name.clone()).or_default());
            }
        }
        let names = abridge(self.carried.iter().map(FileName::to_string).collect());
        // Numbered checkpoints cannot be told from a cache that grows.
        let kind = |name: &FileName| {
            let (folder, file) = name.0.rsplit_once('/').unwrap_or(("", &name.0));
            (folder.to_owned(), Path::new(file).extension().map(ToOwned::to_owned))
        };
        let made: BTreeMap<_, _> = made.into_iter().map(|name| (kind(name), name)).collect();
        let deed = if !self.carried.is_empty() {
            format!("{names} as another run left it, and changed it")
        } else {
            let (old, new) = taken.into_iter().find_map(|it| Some((it, made.get(&kind(it))?)))?;
            format!("{old}, which another run wrote, and made {new}")
        };
        Some(format!("it may not be independent of other runs: it read {deed}"))
    }

    /// Why a completed run is no result: it has gone on from another run's state, and the policy does
    /// not ask for that. Sharing a folder does not ask for it, since folders are shared for data sets.
    pub(super) fn dependence(&self, policy: &Policy) -> Option<String> {
        let is_meant = |name: &String| {
            policy.chdir == Some(false) || policy.shared.iter().any(|it| it.0 == Path::new(name))
        };
        let names = self.carried.iter().map(FileName::to_string);
        let names: Vec<_> = names.filter(|name| !is_meant(name)).collect();
        (!names.is_empty()).then(|| {
            format!(
                "it is not independent of other runs: it read {} as another run left it, and changed it. Keep such state, and what each run writes for itself, in a folder that runs do not share. If it is a cache, name the file itself under `shared`",
                abridge(names)
            )
        })
    }

    /// For a fingerprint with which it has no conflict.
    fn add_to(&self, own: &mut Fingerprint, run: &RunRecord) {
        for (name, hash) in &self.files {
            if own.files.insert(name.clone(), hash.clone()).is_none() {
                own.added_at.insert(name.0.clone(), run.submitted_at.0);
            }
        }
        own.coverage = match own.coverage {
            _ if self.has_unseen_code => Coverage::WholeApp,
            Coverage::Unknown if self.witnesses.contains(&Witness::ServerApp) => {
                Coverage::UsedFiles
            }
            known @ (Coverage::Unknown | Coverage::UsedFiles | Coverage::WholeApp) => known,
        };
    }

    pub(crate) fn has_witness(&self, witness: Witness) -> bool {
        self.witnesses.contains(&witness)
    }
}

impl Campaigns {
    /// The point whose latest attempt this is, unless that has completed.
    pub(crate) fn open_point_of(&self, run: &RunRecord) -> Option<PointKey> {
        let campaign = self.of_run(run)?;
        let point =
            self.points(campaign.id).find(|point| point.attempts.last() == Some(&run.id))?;
        (point.status != PointStatus::Completed).then_some((campaign.id, point.number))
    }

    /// Whether a part of a run that is still open has not told what it uses.
    pub fn has_unseen_code(&self, run: &RunRecord) -> bool {
        self.open_point_of(run).is_some_and(|point| self.usage(point).has_unseen_code)
    }

    pub(crate) fn usage(&self, key: PointKey) -> &Usage {
        &self.points[&key].usage
    }

    fn place_of_fingerprint(&self, key @ (id, _): PointKey) -> Option<usize> {
        let own = self.points[&key].fingerprint.as_ref()?;
        self.record(id).fingerprints.iter().position(|each| each.id == *own)
    }

    /// Drops the files that are the runs' own work, and those that were added for new runs.
    fn unexplained<'a>(
        &self,
        id: CampaignId,
        own: &Fingerprint,
        names: impl Iterator<Item = &'a FileName>,
    ) -> Vec<String> {
        let mut names: BTreeSet<_> = names.filter(|name| !own.is_runs_work(name)).collect();
        if !names.is_empty() {
            let (mut old, mut new) = (Vec::new(), Vec::new());
            for point in self.points(id) {
                let has_seen = point.status == PointStatus::Completed
                    && point.fingerprint.as_ref() == Some(&own.id);
                if has_seen { &mut old } else { &mut new }.push(&point.config);
            }
            names.retain(|name| own.sightings.absent.contains(name) || !name.is_for(&new, &old));
        }
        names.into_iter().map(FileName::to_string).collect()
    }

    /// The files that the run has found and the fingerprint's runs have not, and the reverse.
    fn come_or_gone(&self, id: CampaignId, usage: &Usage, own: &Fingerprint) -> Vec<String> {
        self.unexplained(id, own, own.sightings.disagreements(&usage.sightings))
    }

    /// Returns the id of the fingerprint that the run has now, and warnings for the run.
    pub(crate) fn note_usage(
        &mut self,
        key @ (id, _): PointKey,
        run: &RunRecord,
        witness: Witness,
        uses: Vec<Use>,
        now: Time,
    ) -> Option<(String, Vec<String>)> {
        let mut place = self.place_of_fingerprint(key)?;
        let (mut usage, mut own) =
            (self.usage(key).clone(), self.record(id).fingerprints[place].clone());
        let has_completed = uses.contains(&Use::Completed);
        let mut warnings: Vec<_> = uses
            .into_iter()
            .filter_map(|each| usage.add(each, witness, run.id, &mut own))
            .collect();

        let conflicts = usage.conflicts(run, &own);
        let cause = match self.come_or_gone(id, &usage, &own) {
            _ if !conflicts.is_empty() => {
                Some(format!("it used another version of {}", abridge(conflicts)))
            }
            names if names.is_empty() => None,
            names => Some(format!("{} has come or gone since earlier runs looked", abridge(names))),
        };
        if let Some(cause) = cause {
            warnings.push(format!("it has another fingerprint than it began with, since {cause}"));
            usage.strayed_from.get_or_insert_with(|| own.id.clone());
            self.campaigns.edit(id).fingerprints[place] = own;
            place = self.stray(key, place, &usage, run, now);
            own = self.record(id).fingerprints[place].clone();
        }
        usage.add_to(&mut own, run);
        if has_completed {
            let doubts = self.unexplained(id, &own, own.sightings.doubts(&usage.sightings).iter());
            warnings.extend((!doubts.is_empty()).then(|| {
                format!(
                    "it is pooled with runs that saw other names in a folder that they listed: {}",
                    abridge(doubts)
                )
            }));
            warnings.extend(usage.settle_real_files(&mut own));
            own.sightings.extend(mem::take(&mut usage.sightings));
        }
        let own_id = own.id.clone();
        // Most reports repeat what is known, and then nothing is written.
        if own != self.record(id).fingerprints[place] {
            self.campaigns.edit(id).fingerprints[place] = own;
        }
        if usage != *self.usage(key) {
            self.points.edit(key).usage = usage;
        }
        Some((own_id, warnings))
    }

    /// Gives the point a fingerprint that fits its usage, and returns the place of that. New attempts
    /// keep the fingerprint that was submitted.
    fn stray(
        &mut self,
        key @ (id, number): PointKey,
        from: usize,
        usage: &Usage,
        run: &RunRecord,
        now: Time,
    ) -> usize {
        let left = self.record(id).fingerprints[from].clone();
        let is_needed = (self.points(id))
            .any(|point| point.number != number && point.fingerprint.as_ref() == Some(&left.id));
        let known = &mut self.campaigns.edit(id).fingerprints;
        if !is_needed && from + 1 < known.len() {
            known.remove(from);
        }
        let known = &self.record(id).fingerprints;
        let mut wanted = Fingerprint { fab: run.app.fab, ..left.unused(String::new()) };
        wanted.inputs.extend(usage.inputs.clone());
        usage.add_to(&mut wanted, run);
        let fits = |each: &Fingerprint| {
            each.differences(&wanted, &[]).is_empty()
                && wanted.differences(each, &[]).is_empty()
                && usage.edited(each).next().is_none()
                && self.come_or_gone(id, usage, each).is_empty()
        };
        let fitting = known.iter().position(fits);
        let known = &mut self.campaigns.edit(id).fingerprints;
        let place = fitting.unwrap_or_else(|| {
            let before_last = known.len() - 1;
            known.insert(before_last, Fingerprint { id: wanted.digest(known), ..wanted.clone() });
            before_last
        });
        self.edit_point(key, now).fingerprint = Some(known[place].id.clone());
        place
    }

    /// The point's run has completed. If that settles the id of its fingerprint, returns the old id
    /// and the new one.
    pub(crate) fn close_usage(
        &mut self,
        key @ (id, _): PointKey,
        now: Time,
    ) -> Option<(String, String)> {
        let place = self.place_of_fingerprint(key)?;
        let (known, usage) =
            (&mut self.campaigns.edit(id).fingerprints, &mut self.points.edit(key).usage);
        let Usage { packages, carried, .. } = mem::take(usage);
        let sets = &mut known[place].package_sets;
        let fitting = sets.iter().position(|set| disagreements(set, &packages).next().is_none());
        let set = fitting.unwrap_or(sets.len());
        sets.resize_with(sets.len().max(set + 1), Versions::new);
        sets[set].extend(packages);
        (usage.package_set, usage.carried) = (Some(set), carried);

        // Otherwise two campaigns that differ only in a library would show the same id.
        if !mem::take(&mut known[place].is_provisional) || known[place].files.is_empty() {
            return None;
        }
        let old = mem::take(&mut known[place].id);
        let new = known[place].digest(known);
        (known[place].id, known[place].former_id) = (new.clone(), Some(old.clone()));
        for number in self.numbers(id, |point| point.fingerprint.as_ref() == Some(&old)) {
            self.edit_point((id, number), now).fingerprint = Some(new.clone());
        }
        Some((old, new))
    }

    /// Returns the run's campaign, if its fingerprint has room for copies of so many more bytes.
    pub(crate) fn admit_copies(&mut self, run: &RunRecord, bytes: u64) -> Option<CampaignId> {
        let own = self.fingerprint_of(run)?;
        let (own, has_room) = (own.id.clone(), own.copied_bytes + bytes <= MOST_COPIED_BYTES);
        let id = self.of_run(run).filter(|_| has_room)?.id;
        let mut known = self.campaigns.edit(id).fingerprints.iter_mut();
        known.find(|each| each.id == own)?.copied_bytes += bytes;
        Some(id)
    }

    /// The real files through which completed runs have gone on from other runs.
    pub fn carried_files(&self, id: CampaignId) -> String {
        let completed = self.points(id).filter(|point| point.status == PointStatus::Completed);
        let names: BTreeSet<_> = completed.flat_map(|point| &point.usage.carried).collect();
        abridge(names.into_iter().map(FileName::to_string).collect())
    }

    /// The packages that completed runs of one fingerprint have imported in different versions.
    pub fn mixed_packages(&self, id: CampaignId) -> Versions {
        let completed = self.points(id).filter(|point| point.status == PointStatus::Completed);
        let in_use: BTreeSet<_> =
            completed.filter_map(|it| it.fingerprint.as_ref().zip(it.usage.package_set)).collect();
        let mut mixed = Versions::new();
        for own in &self.record(id).fingerprints {
            let sets = (own.package_sets.iter().enumerate())
                .filter_map(|(at, set)| in_use.contains(&(&own.id, at)).then_some(set));
            let mut first = BTreeMap::new();
            for (name, versions) in sets.flatten() {
                let earlier = *first.entry(name).or_insert(versions);
                if earlier != versions {
                    mixed.entry(name.clone()).or_default().extend(earlier.union(versions).cloned());
                }
            }
        }
        mixed
    }
}
