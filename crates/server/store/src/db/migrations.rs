//! The migrations of both databases.
//!
//! A database's format is the number of migrations that it has been through. It is stamped where it
//! can be read before anything is changed: in SQLite's header, and in Postgres's table `umbel`.

use sqlx::{
    SqlSafeStr,
    migrate::{Migrate, MigrateError, Migration, MigrationType, Migrator},
};

macro_rules! migrations {
    ($($name:literal),+) => {
        pub(crate) const SQLITE: &[&str] =
            &[$(include_str!(concat!("../../../../../migrations/sqlite/", $name, ".sql"))),+];
        pub(crate) const POSTGRES: &[&str] =
            &[$(include_str!(concat!("../../../../../migrations/postgres/", $name, ".sql"))),+];
    };
}

migrations!(
    "0001_initial",
    "0002_campaigns",
    "0003_lease",
    "0004_releases",
    "0005_safety",
    "0006_claims_and_usage"
);

/// The format that this release writes.
pub(crate) const FORMAT: i64 = SQLITE.len() as i64;

/// Applies the migrations after the first `found`. The caller owns the database, has begun a
/// transaction, and stamps the new format in it.
pub(crate) async fn apply(
    scripts: &[&'static str],
    found: i64,
    connection: &mut impl Migrate,
) -> Result<(), MigrateError> {
    let migrations = (1..).zip(scripts).map(|(format, script)| {
        let name = format!("format {format}").into();
        Migration::new(format, name, MigrationType::Simple, script.into_sql_str(), false)
    });
    let mut migrator = Migrator::with_migrations(migrations.collect());
    migrator.set_locking(false);
    // Format 4 and restored backups have no record of sqlx's, so their stamp says what is done.
    migrator.run_direct(Some(found), connection, true).await?;
    migrator.run_direct(None, connection, false).await
}
