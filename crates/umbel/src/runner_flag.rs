//! `--runner` and `--engine`, which several commands take.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use umbel_host::python::runner::Runner;
use umbel_run_state::Engine;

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

pub fn engine_parser() -> impl TypedValueParser<Value = Engine> {
    let values = [
        PossibleValue::new("umbel").help("Virtual nodes"),
        PossibleValue::new("ray").help("Flower's own engine, which needs flwr[simulation]"),
    ];
    PossibleValuesParser::new(values).try_map(|word| word.parse())
}
