//! The names and shapes that the operations have in each range of Flower's releases.

pub mod server_app_io;
pub mod tasks;
pub mod tasks_1_43;
