//! Whether a figure is better high or low, where a table needs to know that.

use umbel_run_state::{Direction, Objective};

const LOWER: [&str; 14] = [
    "loss",
    "error",
    "err",
    "mse",
    "rmse",
    "mae",
    "nll",
    "perplexity",
    "ppl",
    "wer",
    "seconds",
    "bytes",
    "rounds",
    "never",
];
const HIGHER: [&str; 11] =
    ["accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "dice", "iou", "bleu", "r2"];

/// What the user has said of some figures.
#[derive(Default)]
pub struct Directions(pub Vec<Objective>);

impl Directions {
    /// Where the user has said nothing, the last word of the name counts if it is well known.
    pub fn of(&self, figure: &str) -> Option<Direction> {
        if let Some(said) = self.0.iter().find(|it| it.figure == figure) {
            return Some(said.direction);
        }
        let last = figure.rsplit(['.', '_', '-', '/', ' ']).next()?.to_lowercase();
        let is_lower = LOWER.contains(&&*last) || crate::costs::is_cost(figure);
        is_lower.then_some(Direction::Min).or(HIGHER.contains(&&*last).then_some(Direction::Max))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_ends_in_a_known_word_has_a_direction_of_its_own() {
        let said = Directions(vec!["max:server.attack_loss".parse().unwrap()]);
        let names = ["server.test_Loss", "evaluate.acc", "server.acc_drop", "server.attack_loss"];
        let (min, max) = (Some(Direction::Min), Some(Direction::Max));
        assert_eq!(names.map(|name| said.of(name)), [min, max, None, max]);
    }
}
