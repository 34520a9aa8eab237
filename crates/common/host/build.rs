//! Compiles the library in `preload/`, with the compiler that builds the dependencies' C code.

use std::{env, error::Error, path::PathBuf};

const SOURCES: &str =
    "borrowed crowded denials looks paths places programs reads undo unwatched writes";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=preload");
    let mut compile = cc::Build::new().opt_level(2).debug(false).try_get_compiler()?.to_command();
    compile.args(["-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", "-s", "-o"]);
    compile.arg(PathBuf::from(env::var("OUT_DIR")?).join("preload.so"));
    compile.args(SOURCES.split(' ').map(|name| format!("preload/{name}.c"))).arg("-ldl");
    match compile.status()?.success() {
        true => Ok(()),
        false => Err(format!("{compile:?} failed").into()),
    }
}
