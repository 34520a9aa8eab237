//! Hydra's `range(START, STOP, STEP)`, which leaves out STOP.

use umbel_run_state::{ConfigValue, MOST_POINTS, call_of};

const FORM: &str =
    "give range(STOP), range(START,STOP) or range(START,STOP,STEP), with plain numbers";
const NAMES: [&str; 3] = ["start", "stop", "step"];

/// A number as written in decimal, so that steps of 0.1 lead to 0.3 and not to 0.30000000000000004.
#[derive(Clone, Copy)]
struct Decimal {
    digits: i64,
    /// `None` for an integer.
    power: Option<i32>,
}

impl Decimal {
    fn parse(text: &str) -> Option<Self> {
        let (number, power) = text.split_once(['e', 'E']).unzip();
        let power = power.map(str::parse::<i8>).transpose().ok()?.map(i32::from);
        let (whole, fraction) = number.unwrap_or(text).split_once('.').unzip();
        let digits = [whole.or(number).unwrap_or(text), fraction.unwrap_or_default()].concat();
        let decimals = fraction.map(|fraction| power.unwrap_or(0) - fraction.len() as i32);
        Some(Self { digits: digits.parse().ok()?, power: decimals.or(power) })
    }

    /// In units of ten to this power.
    fn scaled(self, power: i32) -> Option<i128> {
        let factor = 10i64.checked_pow((self.power.unwrap_or(0) - power).try_into().ok()?)?;
        Some(i128::from(self.digits) * i128::from(factor))
    }
}

fn arguments(list: &str) -> Option<[Decimal; 3]> {
    let words: Vec<_> = list.split(',').collect();
    let mut given = [None; 3];
    for (at, word) in words.iter().enumerate() {
        let (place, number) = match word.split_once('=') {
            Some((name, number)) => (NAMES.iter().position(|&known| known == name.trim())?, number),
            None => (if words.len() == 1 { 1 } else { at }, *word),
        };
        if given.get_mut(place)?.replace(Decimal::parse(number.trim())?).is_some() {
            return None;
        }
    }
    let integer = |digits| Decimal { digits, power: None };
    Some([given[0].unwrap_or(integer(0)), given[1]?, given[2].unwrap_or(integer(1))])
}

/// `None` if the text is no range.
pub(crate) fn range(text: &str) -> Option<Result<Vec<ConfigValue>, String>> {
    call_of("range", text).map(expand)
}

fn expand(list: &str) -> Result<Vec<ConfigValue>, String> {
    let given = arguments(list).ok_or(FORM)?;
    let power = given.iter().filter_map(|number| number.power).min().map(|least| least.min(0));
    let [Some(start), Some(stop), Some(step)] = given.map(|each| each.scaled(power.unwrap_or(0)))
    else {
        return Err("the numbers of the range are too far apart in size".to_owned());
    };
    if step == 0 {
        return Err("the step of a range cannot be 0".to_owned());
    }
    let span = ((stop - start) * step.signum()).max(0).unsigned_abs();
    let count = span.div_ceil(step.unsigned_abs());
    if count > MOST_POINTS as u128 {
        return Err(format!("the range has {count} values; the limit is {MOST_POINTS} runs"));
    }
    let values = (0..count as i128).map(|at| start + at * step).map(|digits| match power {
        None => ConfigValue::Integer(digits as i64),
        Some(power) => ConfigValue::Float(format!("{digits}e{power}").parse().unwrap_or(f64::NAN)),
    });
    Ok(values.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_the_values_that_hydra_gives_it() {
        for (text, expected) in [
            ("range(1,6)", "1 2 3 4 5"),
            ("range(3)", "0 1 2"),
            ("range( 0, 10, 4 )", "0 4 8"),
            ("range(3,0,-1)", "3 2 1"),
            ("range(start=1,stop=6,step=2)", "1 3 5"),
            ("range(0,0.4,0.1)", "0.0 0.1 0.2 0.3"),
            ("range(1e-3,3e-3,1e-3)", "0.001 0.002"),
            ("range(-.5,1)", "-0.5 0.5"),
            ("range(5,1)", ""),
        ] {
            let values: Vec<_> =
                range(text).unwrap().unwrap().iter().map(ToString::to_string).collect();
            assert_eq!(values.join(" "), expected, "{text}");
        }
    }

    #[test]
    fn a_bad_or_huge_range_is_refused() {
        for text in ["()", "(a)", "(1,2,0)", "(1,2,3,4)", "(1,start=2)", "(0,9e18)", "(0,1,1e-99)"]
        {
            assert!(range(&format!("range{text}")).unwrap().is_err(), "{text}");
        }
        assert!(range("ranges").is_none());
    }
}
