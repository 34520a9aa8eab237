//! Loads the state.

use std::io;

use umbel_run_state::{BlobName, ObjectId, ObjectLocation, Settings, State};
use umbel_store::{Blobs, Database, Error, History, Stores, Writer};
use umbel_wire::flower::object::digest_of;

use crate::{
    Clock, Committer, Coordinator, contact::ContactFile, format_4::complete_campaigns,
    objects::blobs_of, transaction::Files,
};

impl Coordinator {
    /// Takes the database. Nothing is committed until the [`Committer`] runs.
    pub async fn open(
        writer: Writer,
        stores: &Stores,
        settings: Settings,
    ) -> Result<(Self, Committer), Error> {
        let history = writer.history();
        let snapshot = complete_campaigns(history.snapshot().await?, &history).await?;
        let blobs = stores.blobs(history.blob_names().await?)?;

        // Blobs are written and not synced, so a power cut may have damaged any of them. With a
        // bucket the files are only a cache, which starts empty and checks what it takes in.
        let is_cache = stores.bucket.is_some();
        let damaged: Vec<_> = (snapshot.objects.iter().filter(|_| !is_cache))
            .filter_map(|object| match object.place {
                ObjectLocation::Blob(name) => {
                    Some((object.clone(), verify(&blobs, name, object.id).err()?))
                }
                ObjectLocation::Row => None,
            })
            .collect();
        let clock = Clock::start();
        let mut state = State::restore(snapshot, settings, clock.now());
        let contact = ContactFile::in_dir(&stores.dir);
        contact.read().into_iter().for_each(|at| state.note_last_contact(at));
        blobs.sweep(&blobs_of(&state))?;
        for (object, error) in damaged {
            state.object_damaged(
                object.run,
                object.id,
                object.place,
                &error.to_string(),
                clock.now(),
            );
        }

        let files = Files {
            blobs,
            outputs: stores.outputs(),
            checkpoints: stores.checkpoints(),
            contact,
            retention: stores.retention,
            maintenance: Default::default(),
        };
        let coordinator = Self::new(state, clock, history, Some(files));
        coordinator.live.lock().lease = writer.lease();
        Ok((coordinator.clone(), Committer { coordinator, writer }))
    }

    /// The state as a server left it, for reading only: nothing would ever commit a change.
    pub async fn open_read_only(database: &Database) -> Result<Self, Error> {
        let history = History::open(database).await?;
        let clock = Clock::start();
        let state = State::restore(
            complete_campaigns(history.snapshot().await?, &history).await?,
            Settings::default(),
            clock.now(),
        );
        Ok(Self::new(state, clock, history, None))
    }
}

fn verify(blobs: &Blobs, name: BlobName, id: ObjectId) -> io::Result<()> {
    if ObjectId(digest_of(blobs.read(name)?)?) != id {
        return Err(io::Error::other("its bytes no longer match its hash"));
    }
    Ok(())
}
