//! Corrects the `:authority` header of the apiserver's requests.
//!
//! The KMS v1 client, and the v2 client of older apiservers, send the socket's path there. That is no host name, so
//! our HTTP/2 library resets the stream, and it has no setting to be lenient. Each connection therefore passes through
//! this relay, which writes `localhost` in its place and leaves all else as it is.

use std::io;

use loona_hpack::{Decoder, encoder::encode_integer};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream},
    net::UnixStream,
};
use tracing::debug;
use zeroize::Zeroize;

const PREFACE_LENGTH: usize = 24;
const FRAME_HEAD_LENGTH: usize = 9;
/// HTTP/2's defaults, which the server does not raise.
const FRAME_LIMIT: usize = 16_384;
const TABLE_LIMIT: usize = 4096;

const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;

const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

/// Returns the server's end of `client`'s connection. `guard` is dropped when that ends.
pub(super) fn relay(client: UnixStream, guard: impl Send + 'static) -> DuplexStream {
    let (server, relay) = tokio::io::duplex(FRAME_LIMIT);
    tokio::spawn(async move {
        let ((requests, mut to_client), (mut replies, to_server)) = (client.into_split(), tokio::io::split(relay));
        let ended = tokio::select! {
            result = forward(BufReader::new(requests), to_server) => result,
            result = tokio::io::copy(&mut replies, &mut to_client) => result.map(drop),
        };
        drop(guard);
        if let Some(error) = ended.err().filter(|error| error.kind() == io::ErrorKind::InvalidData) {
            debug!(%error, "closed a connection");
        }
    });
    server
}

struct Frame {
    type_: u8,
    flags: u8,
    stream: [u8; 4],
    payload: Vec<u8>,
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut head = [0; FRAME_HEAD_LENGTH];
        from.read_exact(&mut head).await?;
        let [high, middle, low, type_, flags, stream @ ..] = head;
        let length = usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
        if length > FRAME_LIMIT {
            return Err(invalid("a frame is too long"));
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        Ok(Self { type_, flags, stream, payload })
    }

    async fn write(&self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let [.., high, middle, low] = self.payload.len().to_be_bytes();
        let mut bytes = [&[high, middle, low, self.type_, self.flags][..], &self.stream, &self.payload].concat();
        let written = to.write_all(&bytes).await;
        bytes.zeroize();
        written
    }

    /// The header block of a HEADERS frame, without its padding and priority.
    fn fragment(&self) -> Option<&[u8]> {
        let padded = self.flags & PADDED != 0;
        let padding = if padded { usize::from(*self.payload.first()?) } else { 0 };
        let start = usize::from(padded) + if self.flags & PRIORITY != 0 { 5 } else { 0 };
        self.payload.get(start..self.payload.len().checked_sub(padding)?)
    }
}

async fn forward(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut preface = [0; PREFACE_LENGTH];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    let mut decoder = Decoder::new();
    decoder.set_max_allowed_table_size(TABLE_LIMIT);
    loop {
        let mut frame = Frame::read(&mut from).await?;
        if frame.type_ == HEADERS {
            let block = whole_block(&frame, &mut from).await?;
            frame.payload = recode(&mut decoder, &block)?;
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        }
        frame.write(&mut to).await?;
    }
}

async fn whole_block(first: &Frame, from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut block = first.fragment().ok_or_else(|| invalid("the padding is longer than the frame"))?.to_vec();
    let mut flags = first.flags;
    while flags & END_HEADERS == 0 {
        let next = Frame::read(from).await?;
        if next.type_ != CONTINUATION || next.stream != first.stream || block.len() > FRAME_LIMIT {
            return Err(invalid("a header block is cut short or too long"));
        }
        block.extend(&next.payload);
        flags = next.flags;
    }
    Ok(block)
}

/// Writes each header as a plain literal, so that the server's table need not match the client's.
fn recode(decoder: &mut Decoder, block: &[u8]) -> io::Result<Vec<u8>> {
    let mut recoded = Vec::new();
    let decoded = decoder.decode_with_cb(block, |name, value| {
        let value: &[u8] = if *name == *b":authority" { b"localhost" } else { &value };
        if recoded.len() <= FRAME_LIMIT {
            recoded.push(0);
            for text in [&name, value] {
                recoded.extend(encode_integer(text.len(), 7));
                recoded.extend(text);
            }
        }
    });
    if decoded.is_err() || recoded.len() > FRAME_LIMIT {
        return Err(invalid("a header block is malformed or too long"));
    }
    Ok(recoded)
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn relayed(frames: Vec<(u8, u8, Vec<u8>)>) -> Vec<Frame> {
        let (mut input, mut output) = (vec![0; PREFACE_LENGTH], Vec::new());
        for (type_, flags, payload) in frames {
            block_on(Frame { type_, flags, stream: [0, 0, 0, 1], payload }.write(&mut input)).unwrap();
        }
        block_on(forward(input.as_slice(), &mut output)).unwrap_err();
        let mut rest = &output[PREFACE_LENGTH..];
        std::iter::from_fn(|| block_on(Frame::read(&mut rest)).ok()).collect()
    }

    #[test]
    fn the_authority_is_replaced_however_the_headers_are_sent() {
        let mut encoder = loona_hpack::Encoder::new();
        let headers = [(&b":authority"[..], &b"/opt/azurekms.socket"[..]), (b"grpc-timeout", b"3S")];
        // The second block refers to the table that the first one filled.
        let (first, second) = (encoder.encode(headers), encoder.encode(headers));
        let frames = relayed(vec![
            (HEADERS, PADDED | PRIORITY, [&[2], &[0; 5][..], &first[..4], &[0; 2]].concat()),
            (CONTINUATION, END_HEADERS, first[4..].to_vec()),
            (0, END_STREAM, b"data".to_vec()),
            (HEADERS, END_HEADERS | END_STREAM, second),
        ]);
        let expected = [(":authority".into(), "localhost".into()), ("grpc-timeout".into(), "3S".into())];
        for (frame, flags) in [(&frames[0], END_HEADERS), (&frames[2], END_HEADERS | END_STREAM)] {
            assert_eq!((Decoder::new().decode(&frame.payload).unwrap(), frame.flags), (expected.to_vec(), flags));
        }
        assert_eq!(frames[1].payload, b"data");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn noise_ends_the_connection_or_comes_out_well_formed(flags: u8, payload in vec(any::<u8>(), 0..12)) {
            for frame in relayed(vec![(HEADERS, flags | END_HEADERS, payload)]) {
                prop_assert!(Decoder::new().decode(&frame.payload).is_ok());
            }
        }
    }
}
