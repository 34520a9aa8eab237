//! What a round, a figure and a mean are. The command line, the dashboard and Python only show them.
//!
//! Nothing here does I/O: callers pass in the stored rows.

pub mod best;
pub mod costs;
pub mod curves;
pub mod direction;
mod markup;
pub mod means;
pub mod per_node;
mod pivot;
pub mod reach;
pub mod rounds;
pub mod rows;
pub mod selection;
pub mod series;
mod sheet;
pub mod steps;
pub mod summary;

pub use sheet::{Cell, NamedRow, Readers, Sheet, csv_lines};
