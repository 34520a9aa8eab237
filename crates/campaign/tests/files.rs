use std::{path::Path, time::Duration};

use umbel_campaign::{CampaignFile, Mistake};
use umbel_run_state::{Policy, Timeout};
use umbel_wire::flower::fab::Manifest;

const HEAD: &str = "name = \"mia\"\napp = \".\"\n";
const FULL: &str = r#"name = "mia"  # Zürich
app = "../app"
[config]
rounds = 10
note = """a
b"""
[sweep]
seed = [1, 2]
opt.lr = [0.01, 0.1]
[placement]
min-nodes = 5
labels = { site = "a" }
federation = "@none/north"
wait = "10m"
[policy]
retries = 3
run-timeout = 90
"#;

fn parse(bytes: impl AsRef<[u8]>) -> Result<CampaignFile, Mistake> {
    CampaignFile::parse(Path::new("lab/c.toml"), bytes.as_ref())
}

fn runs(body: &str, overrides: &[&str]) -> Result<Vec<String>, Mistake> {
    let CampaignFile { mut sweep, execution, .. } = parse(format!("{HEAD}{body}"))?;
    overrides.iter().try_for_each(|text| sweep.apply(text))?;
    let config = toml::toml! { a = 1
    b = 0.5
    text = ""
    flag = false };
    let configs = sweep.configs_for(&Manifest { config, ..Manifest::default() }, &execution)?;
    let line = |config| toml::to_string(&config).unwrap().trim().replace('\n', ", ");
    Ok(configs.into_iter().map(line).collect())
}

#[test]
fn a_file_gives_its_runs_in_its_own_order() {
    let file = parse(FULL).unwrap();
    assert_eq!((&*file.name, &*file.app), ("mia", Path::new("lab/../app")));
    assert_eq!(file.placement.wait, Some(Timeout(Some(Duration::from_mins(10)))));
    assert_eq!(file.placement.federation.as_deref(), Some("north"));
    let run_timeout = Some(Timeout(Some(Duration::from_secs(90))));
    assert_eq!(file.policy, Policy { retries: 3, run_timeout, ..Policy::default() });
    let configs = file.sweep.configs().unwrap();
    let pairs: Vec<_> = configs.iter().map(|c| format!("{} {}", c["seed"], c["opt.lr"])).collect();
    assert_eq!(pairs, ["1 0.01", "1 0.1", "2 0.01", "2 0.1"]);
    assert!(configs.iter().all(|config| config["rounds"].to_string() == "10"));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let clean = format!("{:?}", parse(FULL).unwrap());
    let windows = format!("\u{feff}{}", FULL.replace('\n', "\r\n"));
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.as_bytes(), &wide] {
        assert_eq!(format!("{:?}", parse(bytes).unwrap()), clean);
    }
    let latin = parse(b"name = \"a\"\napp = \"Z\xfcrich\"").unwrap_err();
    assert_eq!(latin.to_string(), "lab/c.toml, line 2: this is not UTF-8; save the file as UTF-8");
}

#[test]
fn listed_runs_override_the_config_and_cross_the_sweep() {
    let body = "[config]\na = 1\n[sweep]\nb = [1.0, 2.0]\n[[runs]]\n[[runs]]\na = 2";
    let expected = ["a = 1, b = 1.0", "a = 1, b = 2.0", "a = 2, b = 1.0", "a = 2, b = 2.0"];
    assert_eq!(runs(body, &[]).unwrap(), expected);
    assert_eq!(runs(body, &["a=7", "b=.5"]).unwrap(), ["a = 7, b = 0.5"]);
    assert_eq!(runs("", &[]).unwrap(), [""]);
}

#[test]
fn overrides_take_toml_or_bare_words() {
    let one = |text| runs("", &[text]).unwrap();
    assert_eq!(one("b=0.1,1e-3"), ["b = 0.1", "b = 0.001"]);
    assert_eq!(one("a=[1, 2]"), ["a = 1", "a = 2"]);
    assert_eq!(one("text=adam,data/x"), [r#"text = "adam""#, r#"text = "data/x""#]);
    assert_eq!(one(r#"text="a,b","1""#), [r#"text = "a,b""#, r#"text = "1""#]);
    assert_eq!(one("flag=true,false"), ["flag = true", "flag = false"]);
    assert_eq!(one("flag=True,False"), ["flag = true", "flag = false"]);
    assert_eq!(one("text=1.10,true"), [r#"text = "1.10""#, r#"text = "true""#]);
    for (bad, says) in [("a", "KEY=VALUE"), ("a=", "no values"), ("a=1,,2", "missing")] {
        let error = runs("", &[bad]).unwrap_err().to_string();
        assert!(error.starts_with(&format!("override `{bad}`")) && error.contains(says), "{error}");
    }
}

#[test]
fn each_mistake_is_told_with_its_line() {
    let hundred = format!("{:?}", Vec::from_iter(0..100));
    let enormous = format!("[sweep]\na = {hundred}\nb = {hundred}\ntext = [1, 2]");
    for (body, line, says) in [
        ("retries = 2", 3, "unknown key `retries`"),
        ("[policy]\n\nretires = 2", 5, "unknown key `retires`"),
        ("[policy]\nretries = \"two\"", 4, "a whole number from 0 to 255"),
        ("[policy]\nconcurrency = 0", 4, "a whole number from 1"),
        ("[policy]\nrun-timeout = \"soon\"", 4, "a duration such as"),
        ("[placement]\nnodes = \"gpu-01\"", 4, "expected a sequence"),
        ("[placement]\nnodes = []", 3, "`nodes` is empty"),
        ("[placement]\nnodes = [\"x\"]\nmin-nodes = 2", 3, "names only 1"),
        ("[simulation]\nclient-resources-num-gpus = \"all\"", 4, "a number of GPUs, or"),
        ("[config]\na = 1\nlr = 1", 5, "`lr` is not in the app's"),
        ("[config]\na = [1, 2]", 4, "go under [sweep]"),
        ("[config]\ntext = 2026-01-01", 4, "quoted text"),
        ("[config]\na = 9223372036854775808", 4, "64-bit"),
        ("[config]\nb = \"0.1\"", 4, "give a number"),
        ("[config]\nflag = \"no\"", 4, "give true or false"),
        ("[config]\na = 1\na = 2", 5, "duplicate key"),
        ("[config]\na = ", 4, "quoted"),
        ("[config]\na = adam\"", 4, "missing opening quote"),
        ("config = 1", 3, "must be a table"),
        ("[sweep]", 3, "[sweep] is empty"),
        ("[sweep]\na = []", 4, "has no values"),
        ("[sweep]\na = 1", 4, "must be a list"),
        ("[sweep]\na = [\n1,\n1]", 6, "has 1 twice"),
        (&enormous, 6, "100 × 100 × 2 runs; the limit is 10000"),
        ("[runs]\na = 1", 3, "[[runs]]"),
        ("[[runs]]\na = 1\n[[runs]]\na = 1", 5, "the same as that of lab/c.toml, line 3"),
        ("[sweep]\na = [1]\n[[runs]]\na = 2", 6, "also under [sweep]"),
    ] {
        let error = runs(body, &[]).unwrap_err().to_string();
        let place = format!("lab/c.toml, line {line}: ");
        assert!(error.starts_with(&place) && error.contains(says), "{body}\n{error}");
    }
    assert_eq!(parse("app = '.'").unwrap_err().to_string(), "lab/c.toml: missing key `name`");
}
