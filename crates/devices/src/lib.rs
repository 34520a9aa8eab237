//! The devices of a simulation with simulated time: how fast each is, and when it is there.
//!
//! Nothing here does I/O. Times are microseconds since the simulation began, at midnight.

mod availability;
mod spreadsheet;

use std::collections::BTreeMap;

use strum::VariantArray;
use umbel_run_state::{ConfigValue, Devices, Distribution};

pub use self::availability::Availability;
use self::spreadsheet::Spreadsheet;

pub type Micros = u64;
/// Later than anything happens. Sums of a few such times do not overflow.
pub const NEVER: Micros = 1 << 58;

const AVAILABILITY: &str = "availability";
const PARTITION: &str = "partition";

pub fn micros(seconds: f64) -> Micros {
    ((seconds * 1e6).round() as Micros).min(NEVER)
}

/// The columns that hold numbers.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Column {
    SecondsPerExample,
    SecondsPerMessage,
    DownloadMbps,
    UploadMbps,
    Dropout,
    Slowdown,
    /// The hours by which the device's day is ahead of the simulation's.
    UtcOffset,
}

impl Column {
    fn named(name: &str) -> Result<Self, String> {
        name.parse().map_err(|_| {
            let all = Vec::from_iter(Self::VARIANTS.iter().map(ToString::to_string)).join(", ");
            format!("`{name:.80}` is no column of a device; they are {all} and {AVAILABILITY}")
        })
    }

    /// For values from `least` to `most`.
    fn check(self, (least, most): (f64, f64)) -> Result<(), String> {
        let rule = match self {
            Self::DownloadMbps | Self::UploadMbps if least <= 0.0 => "must be above 0",
            Self::Dropout if least < 0.0 || most > 1.0 => "is a chance, and so must be from 0 to 1",
            Self::UtcOffset => return Ok(()),
            _ if least < 0.0 => "cannot be negative",
            _ => return Ok(()),
        };
        Err(format!("`{self}` {rule}"))
    }
}

enum Source {
    Fixed(f64),
    Drawn(Distribution),
    /// By partition.
    Listed(Vec<Option<f64>>),
}

/// What the settings say of all devices.
#[derive(Default)]
pub struct Fleet {
    columns: BTreeMap<Column, Source>,
    /// One for all nodes, or else one for each partition.
    common: Option<Availability>,
    listed: Vec<Availability>,
    /// For each file, how many partitions it has, and where it ends.
    extents: Vec<(usize, String)>,
}

/// One node's. What it lacks costs nothing.
pub struct Device<'a> {
    pub values: BTreeMap<Column, f64>,
    availability: Option<&'a Availability>,
}

/// The names of the files that the settings need.
pub fn files_of(Devices(settings): &Devices) -> impl Iterator<Item = &str> {
    settings.iter().filter_map(|(key, value)| match value {
        ConfigValue::Text(text) if key == Devices::FILE => Some(&**text),
        ConfigValue::Text(text) if key == AVAILABILITY && is_trace(text) => Some(&**text),
        _ => None,
    })
}

/// A daily pattern has no letters.
fn is_trace(availability: &str) -> bool {
    availability.contains(char::is_alphabetic)
}

impl Fleet {
    /// `files` has the texts of [`files_of`] the settings. A setting wins over the file's column.
    pub fn read(
        Devices(settings): &Devices,
        files: &BTreeMap<String, String>,
    ) -> Result<Self, String> {
        let open = |name: &str| {
            let text =
                files.get(name).ok_or_else(|| format!("{name} was not stored with the app"))?;
            Spreadsheet::read(name, text)
        };
        let mut fleet = Self::default();
        match settings.get(Devices::FILE) {
            Some(ConfigValue::Text(name)) => fleet.read_rows(&open(name)?)?,
            Some(other) => return Err(format!("{other} is not the name of a file of devices")),
            None => {}
        }
        for (key, value) in settings.iter().filter(|(key, _)| *key != Devices::FILE) {
            let text = value.to_string();
            if key == AVAILABILITY && is_trace(&text) {
                let sheet = open(&text)?;
                fleet.listed = Availability::of_trace(&sheet)?;
                fleet.extents.push((fleet.listed.len(), sheet.end()));
            } else if key == AVAILABILITY {
                fleet.common = Some(Availability::daily(&text)?);
            } else {
                let column = Column::named(key)?;
                let (bounds, source) = match text.parse::<f64>() {
                    Ok(number) if number.is_finite() => ((number, number), Source::Fixed(number)),
                    _ => {
                        let drawn: Distribution =
                            text.parse().map_err(|why| format!("`{key}`: {why}"))?;
                        (drawn.bounds(), Source::Drawn(drawn))
                    }
                };
                column
                    .check(bounds)
                    .map_err(|rule| format!("{rule}, which {text} does not keep to"))?;
                fleet.columns.insert(column, source);
            }
        }
        Ok(fleet)
    }

    fn read_rows(&mut self, sheet: &Spreadsheet) -> Result<(), String> {
        let partitions = sheet.by_partition()?;
        if let Some(twice) = partitions.iter().find_map(|rows| rows.get(1)) {
            return Err(sheet.mistake(twice, "an earlier row has this partition too"));
        }
        let rows = || partitions.iter().map(|rows| rows[0]);
        for (at, name) in sheet.columns().filter(|(_, name)| *name != PARTITION) {
            if name == AVAILABILITY {
                let read = |row| {
                    Availability::daily(sheet.text(row, at)).map_err(|why| sheet.mistake(row, why))
                };
                self.listed = rows().map(read).collect::<Result<_, _>>()?;
                continue;
            }
            let column = Column::named(name).map_err(|why| sheet.mistake_in_header(why))?;
            let read = |row| {
                let number = sheet.number(row, at)?;
                let checked = number.map(|it| column.check((it, it))).transpose();
                checked.map(|_| number).map_err(|why| sheet.mistake(row, why))
            };
            self.columns
                .insert(column, Source::Listed(rows().map(read).collect::<Result<_, _>>()?));
        }
        self.extents.push((partitions.len(), sheet.end()));
        Ok(())
    }

    /// Refuses a simulation for which the files have too few rows.
    pub fn require(&self, nodes: u32) -> Result<(), String> {
        match self.extents.iter().find(|(count, _)| *count < nodes as usize) {
            Some((count, end)) => Err(format!(
                "{end}: partition {count} is missing; the simulation has {nodes} nodes, numbered from 0"
            )),
            None => Ok(()),
        }
    }

    pub fn has_availability(&self) -> bool {
        self.common.is_some() || !self.listed.is_empty()
    }

    pub fn has(&self, column: Column) -> bool {
        self.columns.contains_key(&column)
    }

    pub fn is_drawn(&self) -> bool {
        self.columns.values().any(|source| matches!(source, Source::Drawn(_)))
    }

    /// What is drawn follows from the seed, the column and the partition, and from nothing else.
    pub fn device(&self, seed: &str, partition: u32) -> Device<'_> {
        let values = self.columns.iter().filter_map(|(&column, source)| {
            let value = match source {
                Source::Fixed(number) => *number,
                Source::Drawn(from) => from.draw(&format!("{seed} {column} {partition}")),
                Source::Listed(all) => (*all.get(partition as usize)?)?,
            };
            Some((column, value))
        });
        let availability = self.common.as_ref().or(self.listed.get(partition as usize));
        Device { values: values.collect(), availability }
    }
}

impl Device<'_> {
    fn get(&self, column: Column) -> f64 {
        self.values.get(&column).copied().unwrap_or(0.0)
    }

    fn transfer(&self, column: Column, bytes: u64) -> Micros {
        self.values.get(&column).map_or(0, |mbps| micros(bytes as f64 * 8.0 / (mbps * 1e6)))
    }

    pub fn download(&self, bytes: u64) -> Micros {
        self.transfer(Column::DownloadMbps, bytes)
    }

    pub fn upload(&self, bytes: u64) -> Micros {
        self.transfer(Column::UploadMbps, bytes)
    }

    /// For a message that this host has needed `measured` seconds for.
    pub fn work(&self, examples: f64, measured: f64) -> Micros {
        micros(
            self.get(Column::SecondsPerMessage)
                + self.get(Column::SecondsPerExample) * examples.max(0.0)
                + self.get(Column::Slowdown) * measured,
        )
    }

    /// `name` tells the message from all others.
    pub fn drops(&self, name: &str) -> bool {
        let chance = self.get(Column::Dropout);
        chance > 0.0 && Distribution::Uniform(0.0, 1.0).draw(name) < chance
    }

    /// The rest of the time online that it is in at `now`, or else the next one.
    pub fn online_from(&self, now: Micros) -> std::ops::Range<Micros> {
        let ahead = micros(self.get(Column::UtcOffset).rem_euclid(24.0) * 3600.0);
        self.availability.map_or(now..NEVER, |own| own.online_from(now, ahead))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "partition,seconds-per-example,upload-mbps,dropout\n0,0.5,8,0.25\n1,2,,0\n";

    fn read(text: &str) -> Result<Fleet, String> {
        let settings = Devices([("file".into(), ConfigValue::Text("d.csv".into()))].into());
        Fleet::read(&settings, &[("d.csv".to_owned(), text.to_owned())].into())
    }

    fn values(text: &str) -> [BTreeMap<Column, f64>; 2] {
        [0, 1].map(|partition| read(text).unwrap().device("", partition).values)
    }

    #[test]
    fn a_file_reads_alike_as_spreadsheets_save_it() {
        assert_eq!(values(CLEAN)[0].values().collect::<Vec<_>>(), [&0.5, &8.0, &0.25]);
        for text in [
            "\r\nPartition;Seconds per example;UPLOAD_MBPS;Dropout;\r\n;;;;\r\n1;2;;0;\r\n0;0,5;8;25%;\r\n",
            "sep=;\npartition;seconds-per-example;upload-mbps;dropout\n0;0.5;8;0.25\n1;2;;0",
            "partition\tseconds-per-example\tupload-mbps\tdropout\r0\t5,0E-01\t 8 \t0,25\r1\t2\t\t0\r",
            "partition,seconds-per-example,upload-mbps,dropout\n0,\"0,5\",8,\"0,25\"\n1,2,,0\n,,,\n",
            ",partition,seconds-per-example,upload-mbps,dropout\n0,0,0.5,8.0,0.25\n1,1.0,2.0,,0.0\n",
        ] {
            assert_eq!(values(text), values(CLEAN), "{text:?}");
        }
    }

    #[test]
    fn a_mistake_is_refused_with_its_line() {
        for (rows, expected) in [
            ("0,1\n\n1,-2", "line 4: `upload-mbps` must be above 0"),
            ("0,1\n2,1", "line 3: partition 1 is missing"),
            ("0,1\n0,1", "line 3: an earlier row"),
            ("0,fast", "line 2: `fast` is not a number"),
            ("0,NaN", "line 2: `NaN` is not a number"),
            ("0,\"1,000\"", "line 2: `1,000` may have a separator of thousands"),
            ("0,1,5", "line 2: this row has more cells"),
            ("0.5,1", "line 2: a partition is a whole number"),
        ] {
            let refusal = read(&format!("partition,upload-mbps\n{rows}")).err().unwrap();
            assert!(refusal.starts_with(&format!("d.csv, {expected}")), "{refusal}");
        }
        let points = read("partition;dropout;upload-mbps\n0;0.5;1,200").err().unwrap();
        assert!(points.contains("line 2: `1,200` may have a separator"), "{points}");
        let mixed = read("partition;upload-mbps\n0;0,5\n1;1.000").err().unwrap();
        assert!(mixed.contains("line 3: `1.000` may have a separator"), "{mixed}");
        assert!(
            read("partition,speed\n0,1").err().unwrap().contains("line 1: `speed` is no column")
        );
        assert!(
            read(CLEAN).unwrap().require(3).unwrap_err().contains("line 3: partition 2 is missing")
        );
    }
}
