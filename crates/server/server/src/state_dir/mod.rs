//! What a server keeps in its state directory. Commands find the server and its data through that.

pub mod certificates;
pub mod secrets;
pub mod server_file;
pub mod storage;
pub mod stores;
