//! Reads what has been committed.

use std::{ops::Range, os::unix::fs::MetadataExt};

use bytes::Bytes;
use umbel_run_state::{
    CampaignId, Event, FabHash, FiguresRecord, LogEntry, MessageRecord, NodeId, NodeRecord,
    ObjectId, RunId, RunRecord, RunStatus, Snapshot, StoredMessage, Subject, Time, TrainingRecord,
};

use crate::{
    BlobNames, Database, Error,
    db::{
        columns::Record,
        postgres,
        sql::{Pool, Value, int, text},
        sqlite_copy::PrivateCopy,
    },
    error::at,
};

#[derive(Clone)]
pub struct History {
    pub(crate) pool: Pool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct EventFilter {
    pub run: Option<RunId>,
    pub node: Option<NodeId>,
    pub subject: Option<Subject>,
    /// The newest so many.
    pub limit: Option<u64>,
}

fn limit(count: Option<u64>) -> Value {
    int(count.unwrap_or(u64::MAX).min(i64::MAX as u64 / 2))
}

/// Both databases know the length of a text without reading it.
fn log_page(order: &str) -> String {
    format!(
        "SELECT * FROM logs WHERE run = $1 AND at IN (SELECT at FROM (\
           SELECT at, SUM(size) OVER (ORDER BY at {order}) - size AS taken FROM (\
             SELECT at, octet_length(text) AS size FROM logs WHERE run = $1 AND at > $2 \
             ORDER BY at {order} LIMIT $3) AS sizes) AS sums WHERE taken < $4) \
         ORDER BY at {order}"
    )
}

impl History {
    /// Opens a database that no server is using, to read it. A SQLite file is never changed or
    /// locked, and one of an older format is read as if it were upgraded.
    pub async fn open(database: &Database) -> Result<Self, Error> {
        let pool = match database {
            Database::Sqlite(path) => PrivateCopy::of(path)?.into_current().await?,
            Database::Postgres(url) => postgres::visit(url).await?,
        };
        Ok(Self { pool })
    }

    /// Whether the state's last server had accounts.
    pub async fn has_accounts(&self) -> Result<bool, Error> {
        Ok(!self.pool.run("SELECT accounts FROM access WHERE accounts = 1", &[]).await?.is_empty())
    }

    /// Names for this server's blobs, which tell them from those of any other database.
    pub async fn blob_names(&self) -> Result<BlobNames, Error> {
        let rows = self.pool.run("SELECT id FROM identity", &[]).await?;
        let id: String = rows.first().ok_or(Error::Row("it has no identity".into()))?.get("id")?;
        // A copy of the database has the same id, but it is another file or another table.
        let place = match &self.pool {
            Pool::Sqlite(pool) => {
                let path = pool.connect_options().get_filename().to_owned();
                path.metadata().map_err(at(&path))?.ino()
            }
            Pool::Postgres(_) => {
                let sql = "SELECT 'identity'::regclass::oid::bigint AS place";
                postgres::only(&self.pool.run(sql, &[]).await?)?.int("place")?
            }
        };
        Ok(BlobNames::new(&id, place))
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }

    pub(crate) async fn all<R: Record>(
        &self,
        sql: &str,
        values: &[Value],
    ) -> Result<Vec<R>, Error> {
        self.pool.run(sql, values).await?.iter().map(R::read).collect()
    }

    /// All live records. Consistent only while nothing is being committed.
    pub async fn snapshot(&self) -> Result<Snapshot, Error> {
        // Going through the live runs keeps this quick however long the history is.
        let messages = "SELECT * FROM messages \
            WHERE run IN (SELECT id FROM runs WHERE retired = 0) AND closed = 0";
        Ok(Snapshot {
            nodes: self.all("SELECT * FROM nodes WHERE presence <> 'unregistered'", &[]).await?,
            runs: self.all("SELECT * FROM runs WHERE retired = 0", &[]).await?,
            messages: self.all(messages, &[]).await?,
            participants: self.all("SELECT * FROM participants", &[]).await?,
            envelopes: self.all("SELECT * FROM envelopes", &[]).await?,
            objects: self
                .all("SELECT run, id, size, round, blob, summary FROM objects", &[])
                .await?,
            error_replies: self.all("SELECT * FROM error_replies", &[]).await?,
            credentials: self.all("SELECT * FROM tokens", &[]).await?,
            used_claims: self.all("SELECT * FROM used_claims", &[]).await?,
            federations: self.all("SELECT * FROM federations", &[]).await?,
            campaigns: self.all("SELECT * FROM campaigns", &[]).await?,
            points: self.all("SELECT * FROM points", &[]).await?,
        })
    }

    pub async fn run(&self, id: RunId) -> Result<Option<RunRecord>, Error> {
        Ok(self.all("SELECT * FROM runs WHERE id = $1", &[int(id)]).await?.pop())
    }

    /// Some of the ids that begin with these digits.
    pub async fn run_ids(&self, prefix: u64, count: usize) -> Result<Vec<RunId>, Error> {
        // An id is stored with its 64 bits, so a range of them must not cross the sign.
        let halves = [(0, i64::MAX as u128), (1 << 63, u64::MAX.into())];
        let mut ids = Vec::new();
        for scale in (0..20).map(|further_digits| 10u128.pow(further_digits)) {
            let first = u128::from(prefix) * scale;
            for (least, most) in halves {
                let (from, to) = (first.max(least), (first + scale - 1).min(most));
                if from <= to && ids.len() < count {
                    let sql = "SELECT id FROM runs WHERE id BETWEEN $1 AND $2 ORDER BY id LIMIT $3";
                    let values = [from as u64, to as u64, (count - ids.len()) as u64].map(int);
                    for row in self.pool.run(sql, &values).await? {
                        ids.push(row.int("id")?);
                    }
                }
            }
        }
        Ok(ids)
    }

    /// The latest attempt of a lineage.
    pub async fn last_of(&self, lineage: RunId) -> Result<Option<RunRecord>, Error> {
        let all: Vec<RunRecord> =
            self.all("SELECT * FROM runs WHERE lineage = $1", &[int(lineage)]).await?;
        Ok(all.into_iter().max_by_key(|run| run.options.attempt.as_ref().map(|own| own.number)))
    }

    /// Newest first.
    pub async fn runs(&self, count: Option<u64>, skip: u64) -> Result<Vec<RunRecord>, Error> {
        let sql = "SELECT * FROM runs ORDER BY submitted_at DESC, id DESC LIMIT $1 OFFSET $2";
        self.all(sql, &[limit(count), limit(Some(skip))]).await
    }

    /// Newest first, from those submitted before a time.
    pub async fn runs_before(
        &self,
        before: Time,
        status: Option<RunStatus>,
        count: u64,
    ) -> Result<Vec<RunRecord>, Error> {
        let sql = "SELECT * FROM runs WHERE submitted_at < $1 \
                   AND $2 IN ('', replace(replace(status, 'failing', 'running'), 'completing', 'running')) \
                   ORDER BY submitted_at DESC, id DESC LIMIT $3";
        self.all(
            sql,
            &[
                int(before),
                text(status.map(|status| status.to_string()).unwrap_or_default()),
                int(count),
            ],
        )
        .await
    }

    pub async fn node(&self, id: NodeId) -> Result<Option<NodeRecord>, Error> {
        Ok(self.all("SELECT * FROM nodes WHERE id = $1", &[int(id)]).await?.pop())
    }

    pub async fn unregistered_nodes(&self) -> Result<Vec<NodeRecord>, Error> {
        self.all("SELECT * FROM nodes WHERE presence = 'unregistered'", &[]).await
    }

    /// In the order in which they were sent.
    pub async fn messages(&self, run: RunId) -> Result<Vec<MessageRecord>, Error> {
        self.all("SELECT * FROM messages WHERE run = $1 ORDER BY seq", &[int(run)]).await
    }

    pub async fn messages_in(
        &self,
        run: RunId,
        seqs: Range<u64>,
    ) -> Result<Vec<MessageRecord>, Error> {
        let sql = "SELECT * FROM messages WHERE run = $1 AND seq >= $2 AND seq < $3 ORDER BY seq";
        self.all(sql, &[int(run), int(seqs.start), int(seqs.end)]).await
    }

    /// Messages with the numbers in their replies, in the order in which they were sent.
    pub async fn messages_from(
        &self,
        run: RunId,
        seq: u64,
        count: u64,
    ) -> Result<Vec<StoredMessage>, Error> {
        let sql = "SELECT own.run, own.seq, own.node, own.type, own.round, own.batch, \
                   own.names_round, own.collected, own.sent_at, own.offered_at, own.settled_at, \
                   own.given_up_at, own.sent_bytes, own.reply_bytes, own.error_code, \
                   COALESCE(m.numbers, '') AS numbers, \
                   CAST(CASE WHEN sibling.batch = own.batch THEN 0 ELSE 1 END AS BIGINT) AS is_alone \
                   FROM messages own LEFT JOIN metrics m ON m.run = own.run AND m.seq = own.seq \
                   LEFT JOIN messages sibling ON sibling.run = own.run AND sibling.seq = own.batch + 1 \
                   WHERE own.run = $1 AND own.seq >= $2 ORDER BY own.seq LIMIT $3";
        self.all(sql, &[int(run), int(seq), int(count)]).await
    }

    /// Oldest first.
    pub async fn figures(&self, run: RunId) -> Result<Vec<FiguresRecord>, Error> {
        self.all("SELECT * FROM figures WHERE run = $1 ORDER BY position", &[int(run)]).await
    }

    pub async fn trainings(&self, run: RunId) -> Result<Vec<TrainingRecord>, Error> {
        self.all("SELECT * FROM trainings WHERE run = $1 ORDER BY number", &[int(run)]).await
    }

    pub async fn config_file(
        &self,
        campaign: CampaignId,
        hash: &str,
    ) -> Result<Option<Bytes>, Error> {
        let sql = "SELECT content FROM config_files WHERE campaign = $1 AND hash = $2";
        self.content(sql, &[int(campaign), text(hash)]).await
    }

    /// The first entries after a time: at most `count`, and no more than it takes to reach `bytes`.
    pub async fn log(
        &self,
        run: RunId,
        after: Time,
        count: u64,
        bytes: u64,
    ) -> Result<Vec<LogEntry>, Error> {
        self.all(&log_page("ASC"), &[int(run), int(after), int(count), int(bytes)]).await
    }

    /// Like [`Self::log`], for the last entries. Newest first.
    pub async fn log_tail(
        &self,
        run: RunId,
        after: Time,
        count: u64,
        bytes: u64,
    ) -> Result<Vec<LogEntry>, Error> {
        self.all(&log_page("DESC"), &[int(run), int(after), int(count), int(bytes)]).await
    }

    /// Newest first, and without those that every message brings about.
    pub async fn events_of_note(&self, node: NodeId, count: u64) -> Result<Vec<Event>, Error> {
        let sql = "SELECT * FROM events WHERE node = $1 AND subject = 'node' AND routine = 0 \
                   ORDER BY id DESC LIMIT $2";
        self.all(sql, &[int(node), int(count)]).await
    }

    /// Oldest first.
    pub async fn events(&self, filter: EventFilter) -> Result<Vec<Event>, Error> {
        let conditions = [
            ("run", filter.run.map(int)),
            ("node", filter.node.map(int)),
            ("subject", filter.subject.map(text)),
        ];
        let mut sql = "SELECT * FROM events WHERE 1 = 1".to_owned();
        let mut values = Vec::new();
        for (column, value) in conditions {
            if let Some(value) = value {
                values.push(value);
                sql += &format!(" AND {column} = ${}", values.len());
            }
        }
        values.push(limit(filter.limit));
        sql += &format!(" ORDER BY id DESC LIMIT ${}", values.len());
        let mut events = self.all(&sql, &values).await?;
        events.reverse();
        Ok(events)
    }

    pub async fn fab(&self, hash: FabHash) -> Result<Option<Bytes>, Error> {
        self.content("SELECT content FROM fabs WHERE hash = $1", &[text(hash)]).await
    }

    /// The bytes of an object that is kept in its row.
    pub async fn object(&self, run: RunId, id: ObjectId) -> Result<Option<Bytes>, Error> {
        let sql = "SELECT content FROM objects WHERE run = $1 AND id = $2 AND content IS NOT NULL";
        self.content(sql, &[int(run), text(id)]).await
    }

    async fn content(&self, sql: &str, values: &[Value]) -> Result<Option<Bytes>, Error> {
        self.pool.run(sql, values).await?.first().map(|row| row.bytes("content")).transpose()
    }
}
