use std::{env, error::Error, fs, path::PathBuf};

use protox::{
    prost::Message,
    prost_reflect::prost_types::{FieldDescriptorProto, field_descriptor_proto::Type},
};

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

/// The runner's processes exchange these as JSON.
const IN_FRAMES: &[&str] = &[
    "Assessment",
    "Attempt",
    "Comparison",
    "Gathered",
    "News",
    "Printed",
    "Reached",
    "Resumption",
    "ShareRequest",
    "SimulationPlan",
    "StateNote",
];

const WORDS: &str =
    "#[derive(strum::Display, strum::EnumString)] #[strum(serialize_all = \"kebab-case\")]";
const TOML_DOCUMENTS: [&str; 3] = ["RunConfig", "Placement", "Simulation"];
const MESSAGES: [(&str, &str); 4] = [
    ("RunConfig", "#[serde(transparent)]"),
    ("Placement", "#[serde(rename_all = \"kebab-case\")]"),
    ("Simulation", "#[serde(rename_all = \"kebab-case\")]"),
    ("ConfigValue", "#[serde(transparent)]"),
];
const FIELDS: [(&str, &str); 2] = [
    ("Placement.nodes", "#[serde(skip_serializing_if = \"Vec::is_empty\")]"),
    (
        "Placement.labels",
        "#[serde(skip_serializing_if = \"std::collections::BTreeMap::is_empty\")]",
    ),
];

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

    let runner = tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .bytes(".")
        .extern_path(".flwr.proto", "crate::flower");
    let as_frame = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
    (IN_FRAMES.iter())
        .fold(runner, |all, name| {
            all.message_attribute(format!(".umbel.v1.runner.{name}"), as_frame)
        })
        .compile_fds(protox::compile(["umbel/v1/runner.proto"], [ROOT])?)?;

    let umbel = protox::compile(UMBEL, [ROOT])?;
    let mut builder = tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .message_attribute(".umbel.v1", "#[derive(serde::Serialize)]")
        .field_attribute(".umbel.v1.Files.contents", "#[serde(skip)]")
        .enum_attribute("ConfigValue.kind", "#[derive(serde::Serialize)] #[serde(untagged)]");
    for (path, attribute) in MESSAGES {
        builder = builder.message_attribute(format!(".umbel.v1.{path}"), attribute);
    }
    for (path, attribute) in FIELDS {
        builder = builder.field_attribute(path, attribute);
    }
    for file in &umbel.file {
        for name in file.enum_type.iter().map(|each| each.name()) {
            builder = builder.type_attribute(format!(".umbel.v1.{name}"), WORDS);
        }
        for message in &file.message_type {
            for field in &message.field {
                if let Some(serializer) = serializer(message.name(), field) {
                    let path = format!(".umbel.v1.{}.{}", message.name(), field.name());
                    builder = builder.field_attribute(path, format!("#[serde({serializer})]"));
                }
            }
        }
    }
    Ok(builder.compile_fds(umbel)?)
}

/// How a field appears in JSON, unless that is as serde has it.
fn serializer(message: &str, field: &FieldDescriptorProto) -> Option<String> {
    let kind = field.type_name().trim_start_matches(".umbel.v1.");
    let with = |function: &str| Some(format!("serialize_with = \"json::{function}\""));
    match field.r#type() {
        Type::Bytes => Some("skip".to_owned()),
        Type::Enum if field.proto3_optional() => with(&format!("optional_word::<{kind}, _>")),
        Type::Enum if field.oneof_index.is_none() => with(&format!("word::<{kind}, _>")),
        Type::Message if message.ends_with("Run") && TOML_DOCUMENTS.contains(&kind) => with("toml"),
        _ => None,
    }
}
