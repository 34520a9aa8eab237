use std::{fs, os::unix::fs::PermissionsExt};

use crate::doctor::{Level, Verdict::*, local::check_flwr, tests::mocks::assert_says};

#[tokio::test]
async fn flwr_is_judged_by_what_it_prints() {
    let bin = tempfile::tempdir().unwrap();
    assert_eq!(check_flwr(bin.path().as_os_str()).await.verdict, Some(FlwrMissing));

    let flwr = bin.path().join("flwr");
    for (script, level, verdict, words) in [
        ("echo Flower version: 1.22.0", Level::Ok, None, "1.22.0"),
        ("echo Flower version: 1.999.0.dev1", Level::Note, None, "1.999.0.dev1"),
        ("echo Flower version: 1.9.0", Level::Problem, Some(FlwrUnsupported), "1.9.0"),
        ("echo Flower version: 2.0.0", Level::Problem, Some(FlwrUnsupported), "2.0.0"),
        ("echo hello", Level::Problem, Some(FlwrBroken), "hello"),
        ("echo ImportError >&2; exit 1", Level::Problem, Some(FlwrBroken), "ImportError"),
    ] {
        fs::write(&flwr, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&flwr, fs::Permissions::from_mode(0o755)).unwrap();
        let finding = check_flwr(bin.path().as_os_str()).await;
        assert_eq!((finding.level, finding.verdict), (level, verdict), "{finding:?}");
        assert_says(&finding.text, words);
    }
}
