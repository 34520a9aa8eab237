//! Who is calling: accounts and their logins, node keys, and SuperExec signatures.

mod accounts;
mod executors;
mod key_list;
mod logins;
pub mod oidc;
mod provider_logins;

pub use accounts::{Account, Accounts, check_account_name, new_token};
pub use executors::ExecutorSecret;
pub use key_list::{KeyListError, parse_key_list};
pub use logins::{Login, Logins};
pub use provider_logins::{Invitation, ProviderLogins};
