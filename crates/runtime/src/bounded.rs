//! Reads input whose size somebody else decides, up to a limit.

use std::{
    io::{self, Read},
    pin::pin,
};

use futures::{Stream, TryStreamExt};

/// All of a body, or `None` as soon as it has over `limit` bytes.
pub async fn collect<E>(
    chunks: impl Stream<Item = Result<impl AsRef<[u8]>, E>>,
    limit: usize,
) -> Result<Option<Vec<u8>>, E> {
    let (mut chunks, mut bytes) = (pin!(chunks), Vec::new());
    while let Some(chunk) = chunks.try_next().await? {
        let (chunk, room) = (chunk.as_ref(), limit - bytes.len());
        if chunk.len() > room {
            return Ok(None);
        }
        // It doubles as a Vec would, but that could take twice the limit.
        if chunk.len() > bytes.capacity() - bytes.len() {
            bytes.reserve_exact(bytes.len().clamp(chunk.len(), room));
        }
        bytes.extend_from_slice(chunk);
    }
    Ok(Some(bytes))
}

/// The same for a file. A pipe, or a file of the kernel's, does not tell its size beforehand.
pub fn read(input: impl Read, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    input.take((limit as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    Ok((bytes.len() <= limit).then_some(bytes))
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};

    use super::*;

    #[tokio::test]
    async fn the_limit_itself_is_allowed_and_endless_input_ends() {
        let chunks = || stream::repeat(io::Result::Ok(b"ab").map_err(drop));
        assert_eq!(collect(chunks().take(2), 4).await, Ok(Some(b"abab".to_vec())));
        assert_eq!(collect(chunks(), 4).await, Ok(None));
        assert_eq!(collect(chunks().take(9), 18).await.unwrap().unwrap().capacity(), 18);
        assert_eq!(read(&b"abab"[..], 4).unwrap(), Some(b"abab".to_vec()));
        assert_eq!(read(io::repeat(0), 4).unwrap(), None);
    }
}
