//! The rules as stories, one file for each subject, and a simulation that mixes them with faults.

mod campaigns;
mod collecting;
mod delivery;
mod fixture;
mod forgetting;
mod nodes;
mod objects;
mod placement;
mod recovery;
mod restarts;
mod roster;
mod runs;
mod samples;
mod simulation;
mod sites;
