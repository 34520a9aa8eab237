//! `umbel certificate`: renews the certificate that `umbel init` made, and replaces its CA.

use std::{
    io::{self, Write},
    path::{self, PathBuf},
};

use chrono::Utc;
use umbel_client::Status;
use umbel_server::state_dir::{
    certificates::{Certificates, Rotation},
    secrets::Secrets,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// The state directory
    #[arg(long, global = true, env = "UMBEL_DIR", default_value = ".umbel")]
    dir: PathBuf,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the certificate's names and dates, and the next step in replacing the CA
    Show,
    /// Issue a new certificate for the same names. A running server picks it up
    Renew {
        /// A name or IP address to add; may be repeated
        #[arg(long = "host", value_name = "NAME", num_args = 1.., value_parser = super::init::host)]
        hosts: Vec<String>,
    },
    /// Replace the CA, step 1: add a new CA to ca.pem, for every client to copy
    NewCa,
    /// Step 2, once all clients have that file: give the server a certificate from the new CA
    SwitchCa {
        /// Return to the old CA, for a client that was forgotten
        #[arg(long)]
        back: bool,
    },
    /// Step 3: take the old CA out of ca.pem, and delete its key
    RetireCa,
}

pub fn run(Args { action, dir }: Args) -> anyhow::Result<Status> {
    let certificates = Certificates::open(&dir)?;
    match &action {
        Action::Show => {}
        Action::Renew { hosts } => certificates.renew(hosts.clone())?,
        Action::NewCa => certificates.add_ca()?,
        Action::SwitchCa { back: false } => certificates.switch_to_new_ca()?,
        Action::SwitchCa { back: true } => certificates.switch_to_old_ca()?,
        Action::RetireCa => certificates.retire_old_ca()?,
    }

    let (mut out, now, rotation) = (io::stdout(), Utc::now(), certificates.rotation()?);
    writeln!(out, "the server's certificate is for {}", certificates.names()?.join(", "))?;
    for expiry in certificates.expiries()? {
        writeln!(out, "{}", expiry.describe(now))?;
        if expiry.is_near(now) && rotation == Rotation::NotBegun {
            writeln!(out, "  {}", expiry.role.remedy())?;
        }
    }
    let ca = path::absolute(Secrets(&dir).tls("ca.pem"))?;
    let ca = ca.display();
    let next = match (rotation, action) {
        (Rotation::Announced, _) => format!(
            "{ca} holds the old CA and the new one.\n\
             Copy it over the file of every node, executor and user, and restart stock SuperNodes\n\
             and SuperExecs. Then run `umbel certificate switch-ca`."
        ),
        (Rotation::Switched, _) => "The server's certificate is from the new CA.\n\
             Once `umbel doctor` passes at every site, run `umbel certificate retire-ca`."
            .to_owned(),
        (Rotation::NotBegun, Action::RetireCa) => format!(
            "{ca} holds only the new CA.\n\
             Copy it out once more: a client trusts the old CA until it has this file."
        ),
        (Rotation::NotBegun, _) => return Ok(Status::Completed),
    };
    writeln!(out, "\n{next}")?;
    Ok(Status::Completed)
}
