//! Generates the gRPC code, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["v1beta1.proto", "v2.proto", "report.proto"], ["proto"])?;
    // Messages that hold plaintext get no `Debug`, so that they cannot be logged by accident.
    let secret = [".v2.EncryptRequest", ".v2.DecryptResponse", ".v1beta1.EncryptRequest", ".v1beta1.DecryptResponse"];
    tonic_prost_build::configure().btree_map(".").skip_debug(secret).compile_fds(files)?;
    Ok(())
}
