//! What a command has to say beside its result. People read it on standard error. A program, such as
//! the Python package, names a file that gets each notice as a line of JSON.

use std::{fs::File, io, io::Write, path::Path, sync::OnceLock};

use serde::Serialize;

static FILE: OnceLock<File> = OnceLock::new();

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Notice<'a> {
    Warning {
        text: &'a str,
    },
    /// The command ends with this exit status.
    Error {
        text: &'a str,
        status: u8,
    },
    /// A run's id or a campaign's name, and the state directory that has it.
    Submitted {
        id: &'a str,
        dir: &'a Path,
    },
}

pub fn also_write_to(path: &Path) -> io::Result<()> {
    let file = File::options().append(true).open(path)?;
    FILE.get_or_init(|| file);
    Ok(())
}

impl Notice<'_> {
    pub fn give(self) {
        match self {
            Self::Warning { text } => eprintln!("warning: {text}"),
            Self::Error { text, .. } => eprintln!("error: {text}"),
            Self::Submitted { .. } => {}
        }
        self.pass_on();
    }

    /// For what people have been told in another way.
    pub fn pass_on(self) {
        if let Some((mut file, line)) = FILE.get().zip(serde_json::to_string(&self).ok()) {
            let _ = file.write_all((line + "\n").as_bytes());
        }
    }
}

/// Takes the arguments of `format!`.
#[macro_export]
macro_rules! warning {
    ($($text:tt)+) => {
        $crate::notices::Notice::Warning { text: &format!($($text)+) }.give()
    };
}
