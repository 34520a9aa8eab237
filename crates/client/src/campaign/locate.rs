//! Finds a campaign by its file or its name.

use std::path::Path;

use umbel_campaign::CampaignFile;

use crate::{Target, usage};

pub fn read_file(path: &Path) -> anyhow::Result<CampaignFile> {
    let file = CampaignFile::read(path).map_err(usage)?;
    umbel_wire::check_name("campaign", &file.name)
        .map_err(|fault| usage(file.name_origin.mistake(fault)))?;
    Ok(file)
}

/// A campaign, and the server that has it.
pub struct Located {
    pub name: String,
    pub target: Target,
}

impl Located {
    pub fn by_name(name: String, target: &Target) -> Self {
        let own = target.campaign_dirs().join(&name);
        let mut target = target.clone();
        if target.server.is_none() && own.is_dir() {
            let own = target.at(own);
            target = Target { token_file: target.token_file.or(own.token_file.clone()), ..own };
        }
        Self { name, target }
    }

    pub fn by_file_or_name(campaign: &Path, target: &Target) -> anyhow::Result<Self> {
        let is_file = campaign.is_file() || campaign.extension().is_some_and(|end| end == "toml");
        let name = campaign.to_str().filter(|name| umbel_wire::check_name("", name).is_ok());
        Ok(match name {
            Some(name) if !is_file => Self::by_name(name.to_owned(), target),
            _ => Self::by_name(read_file(campaign)?.name, target),
        })
    }
}
