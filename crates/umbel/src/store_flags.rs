//! The flags that say where a server's data is kept, which several commands share.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use umbel_server::config::StoreConfig;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Blobs and outputs")]
pub struct StoreFlags {
    /// s3://BUCKET/PREFIX for message blobs and run outputs, or a scratch folder for blobs alone
    #[arg(long, env = "UMBEL_BLOB_STORE", value_name = "PLACE")]
    blob_store: Option<String>,
    /// Such as https://s3.eu-west-1.amazonaws.com
    #[arg(long, env = "UMBEL_S3_ENDPOINT", value_name = "URL")]
    s3_endpoint: Option<String>,
    /// Put the bucket's name in front of the endpoint's host, and not into the path
    #[arg(long, env = "UMBEL_S3_VIRTUAL_HOSTED", value_parser = BoolishValueParser::new())]
    s3_virtual_hosted: bool,
    /// The region that requests are signed for [default: that of an AWS endpoint, AWS_REGION, or us-east-1]
    #[arg(long, env = "UMBEL_S3_REGION", value_name = "NAME")]
    s3_region: Option<String>,
    /// The access key's id
    #[arg(long, env = "UMBEL_S3_ACCESS_KEY_ID", value_name = "ID")]
    s3_access_key_id: Option<String>,
    /// A file with its secret [default: the variable UMBEL_S3_SECRET_ACCESS_KEY]
    #[arg(long, env = "UMBEL_S3_SECRET_KEY_FILE", value_name = "FILE")]
    s3_secret_key_file: Option<PathBuf>,
    /// A file with the session token of temporary keys [default: the variable UMBEL_S3_SESSION_TOKEN]
    #[arg(long, env = "UMBEL_S3_SESSION_TOKEN_FILE", value_name = "FILE")]
    s3_session_token_file: Option<PathBuf>,
    /// In place of keys, use the AWS_* variables or ask the cloud's metadata service for a role
    #[arg(long, conflicts_with_all = ["s3_access_key_id", "s3_secret_key_file", "s3_session_token_file"])]
    s3_instance_credentials: bool,
}

impl StoreFlags {
    pub fn config(&self) -> StoreConfig {
        let own = self.clone();
        StoreConfig {
            blob_store: own.blob_store,
            s3_endpoint: own.s3_endpoint,
            s3_virtual_hosted: own.s3_virtual_hosted,
            s3_region: own.s3_region,
            s3_access_key_id: own.s3_access_key_id,
            s3_secret_key_file: own.s3_secret_key_file,
            s3_session_token_file: own.s3_session_token_file,
            s3_instance_credentials: own.s3_instance_credentials,
        }
    }
}
