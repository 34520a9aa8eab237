//! A folder for each run, named after its config.

use std::{
    collections::{BTreeSet, HashMap},
    path::{Path, PathBuf},
};

use umbel_results::rows::{config, varying};
use umbel_wire::umbel::CampaignRun;

/// What file systems allow for one name.
const LONGEST_NAME: usize = 255;

/// A value is only ever a part of one name.
pub fn inert_name(value: &str) -> String {
    value.replace(|letter: char| letter.is_control() || letter == '/' || letter == '\\', "_")
}

/// Such as `models/{strategy}-{seed}`.
pub struct Template {
    /// The part before the first name with a placeholder. It is the user's own, and may be anywhere.
    root: PathBuf,
    names: Vec<Vec<Part>>,
}

enum Part {
    Literal(String),
    Key(String),
}

impl Template {
    pub fn parse(text: &str) -> Result<Self, String> {
        let first = text.find(['{', '}']).unwrap_or(text.len());
        let (root, rest) = text.split_at(text[..first].rfind('/').map_or(0, |slash| slash + 1));
        let names = rest.split('/').filter(|name| !name.is_empty());
        Ok(Self { root: root.into(), names: names.map(parts).collect::<Result<_, _>>()? })
    }

    /// Names each folder as Hydra would, such as `lr=0.1,seed=2`.
    pub fn usual(root: &Path, runs: &[CampaignRun]) -> Self {
        let keys = varying(&runs.iter().map(config).collect::<Vec<_>>());
        let pairs = keys.into_iter().enumerate().flat_map(|(at, key)| {
            let comma = if at == 0 { "" } else { "," };
            [Part::Literal(format!("{comma}{}=", inert_name(&key))), Part::Key(key)]
        });
        let mut name: Vec<_> = pairs.collect();
        name.extend(name.is_empty().then(|| Part::Key("number".to_owned())));
        Self { root: root.to_owned(), names: vec![name] }
    }

    /// One for each run. It refuses folders that are not apart, or that a link would lead elsewhere.
    pub fn folders(&self, runs: &[&CampaignRun]) -> Result<Vec<PathBuf>, String> {
        let mut taken = HashMap::new();
        let folders = runs.iter().map(|&run| {
            let folder = self.folder(run)?;
            let Some(other) = taken.insert(folder.clone(), run) else { return Ok(folder) };
            let keys = varying(&[config(other), config(run)]);
            let is_used = |key: &String| self.keys().contains(key);
            let key = keys.into_iter().find(|key| !is_used(key)).unwrap_or("number".to_owned());
            Err(format!(
                "runs {} and {} would share the folder {}; add {{{key}}} to --to",
                other.number,
                run.number,
                folder.display()
            ))
        });
        folders.collect()
    }

    fn keys(&self) -> BTreeSet<&String> {
        let parts = self.names.iter().flatten();
        parts.filter_map(|part| if let Part::Key(key) = part { Some(key) } else { None }).collect()
    }

    fn folder(&self, run: &CampaignRun) -> Result<PathBuf, String> {
        let (config, mut folder) = (config(run), self.root.clone());
        let fill = |part: &Part| match part {
            Part::Literal(text) => Ok(text.clone()),
            Part::Key(key) => match (config.get(key), key.as_str(), run.attempts.last()) {
                (Some(value), ..) => Ok(inert_name(&value.to_string())),
                (None, "number", _) => Ok(run.number.to_string()),
                (None, "run", Some(id)) => Ok(inert_name(id)),
                _ => Err(format!(
                    "run {} has no config key `{key}`; --to takes number, run, {}",
                    run.number,
                    config.keys().cloned().collect::<Vec<_>>().join(", ")
                )),
            },
        };
        for parts in &self.names {
            let name = parts.iter().map(fill).collect::<Result<String, _>>()?;
            if name.len() > LONGEST_NAME {
                let number = run.number;
                return Err(format!(
                    "the folder of run {number} would have too long a name; give --to with {{number}}"
                ));
            }
            let is_special = matches!(&*name, "" | "." | "..");
            folder.push(if is_special { format!("_{name}") } else { name });
            if folder.is_symlink() {
                return Err(format!("{} is a link, which could lead anywhere", folder.display()));
            }
        }
        Ok(folder)
    }
}

fn parts(name: &str) -> Result<Vec<Part>, String> {
    let unpaired = || format!("the braces in `{name}` do not pair up");
    let mut pieces = name.split('{');
    let mut texts = vec![(None, pieces.next().unwrap_or_default())];
    for piece in pieces {
        let (key, literal) = piece.split_once('}').ok_or_else(unpaired)?;
        texts.push((Some(key), literal));
    }
    if texts.iter().any(|(_, literal)| literal.contains('}')) {
        return Err(unpaired());
    }
    let parts = texts.into_iter().flat_map(|(key, literal)| {
        key.map(|key| Part::Key(key.to_owned()))
            .into_iter()
            .chain([Part::Literal(literal.to_owned())])
    });
    Ok(parts.collect())
}

#[cfg(test)]
mod tests {
    use umbel_messages::ToProto;
    use umbel_run_state::{ConfigValue, RunConfig};

    use super::*;

    fn run(number: u32, value: &str) -> CampaignRun {
        let config: RunConfig = [("a".to_owned(), ConfigValue::Text(value.to_owned()))].into();
        CampaignRun { number, config: Some(config.to_proto()), ..CampaignRun::default() }
    }

    #[test]
    fn no_value_leads_outside_the_target() {
        for (template, value, expected) in [
            ("out/{a}", "../../x", "out/.._.._x"),
            ("out/{a}/m", "..", "out/_../m"),
            ("out/{a}{a}", ".", "out/_.."),
            ("{a}/m", "", "_/m"),
            ("{a}", "/etc", "_etc"),
            ("../x/run-{number}-{a}/", "b\0", "../x/run-7-b_"),
        ] {
            let folders = Template::parse(template).unwrap().folders(&[&run(7, value)]);
            assert_eq!(folders.unwrap(), [Path::new(expected)]);
        }
    }

    #[test]
    fn runs_never_share_a_folder() {
        let (first, second) = (run(1, "x/y"), run(2, "x_y"));
        let refusal =
            |text| Template::parse(text).unwrap().folders(&[&first, &second]).unwrap_err();
        assert!(refusal("m").ends_with("add {a} to --to"));
        assert!(refusal("m/{a}").ends_with("add {number} to --to"));
        assert!(refusal("{b}").contains("no config key `b`"));
        assert!(Template::parse("{a").is_err() && Template::parse("a}").is_err());
    }
}
