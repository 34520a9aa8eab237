use std::{env, error::Error, fs, path::PathBuf};

use protox::prost::Message;

const ROOT: &str = "../../../proto";
const FLOWER: &[&str] = &[
    "flower/control.proto",
    "flower/earlier_listings.proto",
    "flower/fleet.proto",
    "flower/runtime.proto",
    "flower/server_app_io.proto",
];
const UMBEL: &[&str] =
    &["umbel/v1/operator.proto", "umbel/v1/probe.proto", "umbel/v1/supervision.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={ROOT}");

    let flower = protox::compile(FLOWER, [ROOT])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("flower.bin"), flower.encode_to_vec())?;
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .bytes(".")
        .btree_map(".")
        .compile_fds(flower)?;

    tonic_prost_build::configure()
        .build_server(false)
        .bytes(".")
        .btree_map(".")
        .message_attribute(".umbel.v1", "#[derive(serde::Serialize)]")
        .field_attribute("SubmitRunRequest.fab", "#[serde(skip)]")
        .field_attribute("SubmitCampaignRequest.fab", "#[serde(skip)]")
        .field_attribute("DiscardRequest.filler", "#[serde(skip)]")
        .field_attribute("ArchivePiece.data", "#[serde(skip)]")
        .compile_fds(protox::compile(UMBEL, [ROOT])?)?;
    Ok(())
}
