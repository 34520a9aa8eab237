//! The rows of what runs ran with, and of what their ClientApps printed.

use umbel_run_state::{NodeId, NodeLogRecord, NodeRecord, Platform, PlatformRecord, RunId};
use umbel_wire::flower::object::digest;

use crate::{
    Error, History,
    db::{
        columns::{Cells, Format, Json, Record, json},
        sql::{Row, Value, int, text},
    },
};

fn hash_of_packages(platform: &Platform) -> Value {
    text(hex::encode(digest(format!("{:?}", platform.packages).as_bytes())))
}

pub(crate) fn package_list(PlatformRecord { platform, .. }: &PlatformRecord) -> Cells {
    vec![("hash", hash_of_packages(platform)), ("versions", json(&platform.packages))]
}

impl Record for PlatformRecord {
    fn cells(&self) -> Cells {
        let description = Platform { packages: Default::default(), ..self.platform.clone() };
        vec![
            ("run", int(self.run)),
            ("node", text(self.node.as_deref().unwrap_or_default())),
            ("worker", int(self.worker)),
            ("description", json(&description)),
            ("packages", hash_of_packages(&self.platform)),
        ]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let packages = Json::read(row, "versions")?;
        Ok(Self {
            run: row.int("run")?,
            node: Some(row.get::<String>("node")?).filter(|name| !name.is_empty()),
            worker: row.int("worker")?,
            platform: Platform { packages, ..Json::read(row, "description")? },
        })
    }
}

impl History {
    /// The ServerApp's comes first.
    pub async fn platforms(&self, run: RunId) -> Result<Vec<PlatformRecord>, Error> {
        let sql = "SELECT * FROM platforms JOIN package_lists ON hash = packages \
                   WHERE run = $1 ORDER BY node, worker";
        self.all(sql, &[int(run)]).await
    }

    /// The names of the nodes that have shared anything of the run.
    pub async fn sharers(&self, run: RunId) -> Result<Vec<String>, Error> {
        let sql = "SELECT node FROM node_logs WHERE run = $1 \
                   UNION SELECT node FROM platforms WHERE run = $1 AND node <> '' ORDER BY node";
        self.pool.run(sql, &[int(run)]).await?.iter().map(|row| row.get("node")).collect()
    }

    /// The nodes that the run has sent a message to.
    pub async fn recipients(&self, run: RunId) -> Result<Vec<NodeRecord>, Error> {
        let sql = "SELECT * FROM nodes WHERE id IN (SELECT node FROM messages WHERE run = $1)";
        self.all(sql, &[int(run)]).await
    }

    /// Whether the run has sent a message to the node, or to one of its virtual nodes.
    pub async fn has_sent_to(&self, run: RunId, node: NodeId) -> Result<bool, Error> {
        let sql = "SELECT seq FROM messages JOIN nodes ON nodes.id = node \
                   WHERE run = $1 AND $2 IN (nodes.id, nodes.group_id) LIMIT 1";
        Ok(!self.pool.run(sql, &[int(run), int(node)]).await?.is_empty())
    }

    pub async fn node_log(
        &self,
        run: RunId,
        node: &str,
        after: i64,
        count: u64,
    ) -> Result<Vec<NodeLogRecord>, Error> {
        let sql = "SELECT * FROM node_logs WHERE run = $1 AND is_traceback = 0 AND node = $2 \
                   AND position > $3 ORDER BY position LIMIT $4";
        self.all(sql, &[int(run), text(node), int(after), int(count)]).await
    }

    /// The earliest so many, by the clocks of their nodes.
    pub async fn tracebacks(&self, run: RunId, count: u64) -> Result<Vec<NodeLogRecord>, Error> {
        let sql = "SELECT * FROM node_logs WHERE run = $1 AND is_traceback = 1 \
                   ORDER BY position LIMIT $2";
        self.all(sql, &[int(run), int(count)]).await
    }
}
