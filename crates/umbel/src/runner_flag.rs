//! `--runner` and `--engine`, which several commands take.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use umbel_host::python::runner::Runner;
use umbel_run_state::Engine;

pub fn parser() -> impl TypedValueParser<Value = Runner> {
    let values = [
        PossibleValue::new("fresh")
            .help("Umbel calls the app, and each message to a ClientApp gets a new process"),
        PossibleValue::new("warm")
            .help("Umbel calls the app, and a ClientApp keeps its process for the run"),
        PossibleValue::new("stock").help("Flower's own programs call the app"),
    ];
    PossibleValuesParser::new(values).try_map(|word| word.parse())
}

pub fn engine_parser() -> impl TypedValueParser<Value = Engine> {
    let values = [
        PossibleValue::new("umbel").help("Virtual nodes"),
        PossibleValue::new("ray").help("Flower's own engine, which needs flwr[simulation]"),
    ];
    PossibleValuesParser::new(values).try_map(|word| word.parse())
}
