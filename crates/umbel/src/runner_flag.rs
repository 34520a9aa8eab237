//! `--runner`, which several commands take.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use umbel_host::python::runner::Runner;

const CHOICES: [(Runner, &str, &str); 3] = [
    (
        Runner::Fresh,
        "fresh",
        "Umbel calls the app, and each message to a ClientApp gets a new process",
    ),
    (Runner::Warm, "warm", "Umbel calls the app, and a ClientApp keeps its process for the run"),
    (Runner::Stock, "stock", "Flower's own programs call the app"),
];

pub fn parser() -> impl TypedValueParser<Value = Runner> {
    let values = CHOICES.map(|(_, name, help)| PossibleValue::new(name).help(help));
    PossibleValuesParser::new(values).map(|word| {
        let chosen = CHOICES.into_iter().find(|&(_, name, _)| name == word);
        chosen.expect("the word is one of the choices").0
    })
}
