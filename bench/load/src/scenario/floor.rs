//! The least that a server can do in a round: receive each chunk, hash it and write it to a file,
//! then read it and send it to each receiver. One thread, no protocol, one reused buffer.

use std::{
    fs::{
        File, {self},
    },
    io::{
        Read, Write, {self},
    },
    net::{Ipv4Addr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use umbel_wire::flower::object::Hasher;

use super::model::Size;
use crate::{meter::Meter, target::Dialect};

const BUFFER_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    size: Size,
    /// A directory to make, fill and remove again
    #[arg(long)]
    scratch: PathBuf,
}

pub fn play(&Args { size, ref scratch }: &Args) -> Result<Value> {
    fs::create_dir(scratch).with_context(|| format!("cannot make {}", scratch.display()))?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    let (mut server, _) = listener.accept()?;
    let chunks = size.model_bytes().div_ceil(Dialect::Http.chunk_bytes()).max(1);
    let chunk_bytes = size.model_bytes() / chunks;
    // The model has a receiver for each node, and each reply has one.
    let receivers = [vec![size.nodes], vec![1; size.nodes]].concat();
    let client = thread::spawn({
        let receivers = receivers.clone();
        move || feed(client, chunks * chunk_bytes, &receivers)
    });

    let meter = Meter::this_thread();
    let cpu_before = meter.cpu_seconds()?;
    let mut buffer = vec![0; BUFFER_BYTES];
    for (message, &receivers) in receivers.iter().enumerate() {
        let paths: Vec<_> = (0..chunks).map(|c| scratch.join(format!("{message}-{c}"))).collect();
        for path in &paths {
            store((&server).take(chunk_bytes as u64), path, &mut buffer)?;
        }
        for path in paths.iter().cycle().take(chunks * receivers) {
            copy(File::open(path)?, &mut buffer, |piece| server.write_all(piece))?;
        }
    }
    let cpu = meter.cpu_seconds()? - cpu_before;
    client.join().map_err(|_| anyhow!("the sender panicked"))??;
    fs::remove_dir_all(scratch)?;
    Ok(json!({ "cpu_s_per_gb": cpu / size.gigabytes_moved() }))
}

fn store(source: impl Read, path: &Path, buffer: &mut [u8]) -> io::Result<()> {
    let (mut file, mut hash) = (File::create(path)?, Hasher::default());
    copy(source, buffer, |piece| {
        hash.update(piece);
        file.write_all(piece)
    })?;
    std::hint::black_box(hash.finish());
    Ok(())
}

fn copy(
    mut source: impl Read,
    buffer: &mut [u8],
    mut sink: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    loop {
        match source.read(buffer)? {
            0 => return Ok(()),
            len => sink(&buffer[..len])?,
        }
    }
}

fn feed(mut stream: TcpStream, message_bytes: usize, receivers: &[usize]) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    for &receivers in receivers {
        let message = io::repeat(1).take(message_bytes as u64);
        copy(message, &mut buffer, |piece| stream.write_all(piece))?;
        copy((&stream).take((message_bytes * receivers) as u64), &mut buffer, |_| Ok(()))?;
    }
    Ok(())
}
