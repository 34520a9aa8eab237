use std::time::Duration;

use tokio::{
    io::{self, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use crate::doctor::{Level, Step, Timeouts, Verdict::*, tests::mocks::*};

fn bound() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    socket
}

#[tokio::test]
async fn a_sound_server_passes_every_step() {
    use Step::*;
    let findings = examine(&target(Umbel::default().start().await)).await;
    assert!(findings.iter().all(|finding| finding.level == Level::Ok), "{findings:#?}");
    let steps: Vec<_> = findings.iter().map(|finding| finding.step).collect();
    assert_eq!(steps, [Connect, Http, Grpc, Api, Clock, Key, Account, Hold, Hold, Upload, Upload]);
}

#[tokio::test]
async fn a_name_that_is_not_resolved() {
    let mut target = target("umbel.invalid:9092");
    target.timeouts = Timeouts::of(Duration::from_secs(2));
    assert_says(&diagnose(&target, &[NameNotResolved]).await, "umbel.invalid");
}

#[tokio::test]
async fn a_port_where_nothing_listens() {
    let socket = bound();
    assert_says(&diagnose(&target(socket.local_addr().unwrap()), &[Refused]).await, "--host");
}

#[tokio::test]
async fn packets_that_are_dropped() {
    // Like a firewall, a listener whose backlog is full ignores further attempts.
    let listener = bound().listen(1).unwrap();
    let address = listener.local_addr().unwrap();
    let wait = Duration::from_millis(500);
    let mut backlog = Vec::new();
    while let Ok(stream) = timeout(wait, TcpStream::connect(address)).await {
        backlog.push(stream.unwrap());
    }
    let mut target = target(address);
    target.timeouts.connect = wait;
    assert_says(&diagnose(&target, &[Dropped]).await, "firewall");
}

#[tokio::test]
async fn a_tunnel_to_nowhere() {
    let address = each_connection(|stream| async { drop(stream) }).await;
    assert_says(&diagnose(&target(address), &[NoAnswer]).await, "tunnel");
}

#[tokio::test]
async fn a_frozen_server() {
    let (_listener, address) = listen().await;
    let mut target = target(address);
    target.timeouts.answer = Duration::from_millis(200);
    assert_says(&diagnose(&target, &[NoAnswer]).await, "no answer within 200ms");
}

#[tokio::test]
async fn a_program_that_speaks_another_protocol_is_quoted() {
    let address = each_connection(|mut stream| async move {
        stream.write_all(b"SSH-2.0-Mock\r\n").await?;
        stream.shutdown().await?;
        io::copy(&mut stream, &mut io::sink()).await
    });
    assert_says(&diagnose(&target(address.await), &[Intercepted]).await, "\"SSH-2.0-Mock\"");
}
