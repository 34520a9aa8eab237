fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/umbel/v1/probe.proto");
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .bytes(".")
        .btree_map(".")
        .compile_fds(protox::compile(["umbel/v1/probe.proto"], ["../../proto"])?)?;
    Ok(())
}
