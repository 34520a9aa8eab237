//! The distributions that a search's values and simulated devices are drawn from.
//!
//! A draw is a function of its name alone. So it stays the same when other draws are added, and in
//! every release.

use std::f64::consts::TAU;

use aws_lc_rs::digest::{SHA256, digest};

const FORMS: &str = "give uniform(LOW, HIGH), loguniform(LOW, HIGH), randint(LOW, HIGH), normal(MEAN, STD), lognormal(MU, SIGMA) or choice(A, B, …)";

#[derive(Clone, Debug, PartialEq)]
pub enum Distribution {
    Uniform(f64, f64),
    LogUniform(f64, f64),
    /// Both bounds can be drawn.
    RandInt(f64, f64),
    Normal(f64, f64),
    /// With the mean and the deviation of its logarithm.
    LogNormal(f64, f64),
    Choice(Vec<f64>),
}

/// What stands between the brackets of `NAME(…)`.
pub fn call_of<'a>(name: &str, text: &'a str) -> Option<&'a str> {
    text.trim().strip_prefix(name)?.trim_start().strip_prefix('(')?.strip_suffix(')')
}

impl std::str::FromStr for Distribution {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = || format!("`{text:.80}` is no distribution; {FORMS}");
        let name = text.split('(').next().unwrap_or_default().trim();
        let words = call_of(name, text).ok_or_else(unknown)?.split(',');
        let numbers = words.map(|word| word.trim().parse().ok().filter(|it: &f64| it.is_finite()));
        let numbers = numbers.collect::<Option<Vec<_>>>().ok_or_else(unknown)?;
        let is_whole = |number: f64| number.fract() == 0.0 && number.abs() < 1e15;
        let rule = match (name, &numbers[..]) {
            ("choice", _) => return Ok(Self::Choice(numbers)),
            ("uniform", &[low, high]) if low < high => return Ok(Self::Uniform(low, high)),
            ("uniform", [_, _]) => "LOW must be less than HIGH",
            ("loguniform", &[low, high]) if 0.0 < low && low < high => {
                return Ok(Self::LogUniform(low, high));
            }
            ("loguniform", [_, _]) => "LOW must be above 0, and less than HIGH",
            ("randint", &[low, high]) if low <= high && is_whole(low) && is_whole(high) => {
                return Ok(Self::RandInt(low, high));
            }
            ("randint", [_, _]) => "LOW and HIGH must be whole numbers, in that order",
            ("normal", &[mean, std]) if std >= 0.0 => return Ok(Self::Normal(mean, std)),
            // No draw is further than nine deviations from the mean.
            ("lognormal", &[mu, sigma]) if mu.abs() + 9.0 * sigma > 700.0 => {
                "MU and SIGMA are those of the logarithm, and too large"
            }
            ("lognormal", &[mu, sigma]) if sigma >= 0.0 => return Ok(Self::LogNormal(mu, sigma)),
            ("normal" | "lognormal", [_, _]) => "the deviation cannot be negative",
            _ => return Err(unknown()),
        };
        Err(format!("in `{text:.80}`, {rule}"))
    }
}

impl Distribution {
    pub fn draw(&self, name: &str) -> f64 {
        let hash = digest(&SHA256, name.as_bytes());
        let (words, _) = hash.as_ref().as_chunks::<8>();
        let unit = |at: usize| (u64::from_le_bytes(words[at]) >> 11) as f64 / (1u64 << 53) as f64;
        // The transform of Box and Muller.
        let normal = || (-2.0 * (1.0 - unit(0)).ln()).sqrt() * (TAU * unit(1)).cos();
        match *self {
            Self::Uniform(low, high) => low + (high - low) * unit(0),
            Self::LogUniform(low, high) => (low.ln() + (high / low).ln() * unit(0)).exp(),
            Self::RandInt(low, high) => low + ((high - low + 1.0) * unit(0)).floor(),
            Self::Normal(mean, std) => mean + std * normal(),
            Self::LogNormal(mu, sigma) => (mu + sigma * normal()).exp(),
            Self::Choice(ref all) => all[(all.len() as f64 * unit(0)) as usize],
        }
    }

    /// The least and the greatest value that can be drawn.
    pub fn bounds(&self) -> (f64, f64) {
        match *self {
            Self::Uniform(low, high) | Self::LogUniform(low, high) | Self::RandInt(low, high) => {
                (low, high)
            }
            Self::Normal(..) => (f64::NEG_INFINITY, f64::INFINITY),
            Self::LogNormal(..) => (f64::MIN_POSITIVE, f64::INFINITY),
            Self::Choice(ref all) => {
                all.iter().fold((all[0], all[0]), |(low, high), &it| (low.min(it), high.max(it)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moments(text: &str, of: fn(f64) -> f64) -> (f64, f64) {
        let distribution: Distribution = text.parse().unwrap();
        let all = Vec::from_iter((0..20_000).map(|at| of(distribution.draw(&at.to_string()))));
        let mean = all.iter().sum::<f64>() / all.len() as f64;
        (mean, (all.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / all.len() as f64).sqrt())
    }

    #[test]
    fn draws_have_the_mean_and_the_deviation_of_their_distribution() {
        let same: fn(f64) -> f64 = |it| it;
        for (text, of, mean, std) in [
            ("uniform(2, 14)", same, 8.0, 12f64.sqrt()),
            ("loguniform(1e-4, 1)", f64::log10, -2.0, (16.0f64 / 12.0).sqrt()),
            ("randint(1, 3)", same, 2.0, (2.0f64 / 3.0).sqrt()),
            ("normal(5, 2)", same, 5.0, 2.0),
            ("lognormal(-3, 1)", f64::ln, -3.0, 1.0),
            ("choice(0, 10)", same, 5.0, 5.0),
        ] {
            let found = moments(text, of);
            assert!((found.0 - mean).abs() < 0.03 * std, "{text}: {found:?}");
            assert!((found.1 - std).abs() < 0.03 * std, "{text}: {found:?}");
        }
    }

    #[test]
    fn what_cannot_be_drawn_from_is_refused() {
        let all = "uniform(1,1) loguniform(0,1) randint(1,2.5) normal(0,-1) choice() beta(1,2) 3";
        for text in all.split(' ').chain(["uniform(0, inf)", "uniform(0, 1"]) {
            assert!(text.parse::<Distribution>().is_err(), "{text}");
        }
    }
}
