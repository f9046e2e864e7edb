//! Finds where WebSocket frames begin (RFC 6455, 5.2), only to tell messages from a server's heartbeat.
//!
//! Many servers ping every few seconds and browsers answer by themselves, which would keep a sandbox awake for as long
//! as a tab is open. The bytes are passed on as they are, so a mistake here can cost nothing but the idle clock.

const PING: u8 = 0x9;
const PONG: u8 = 0xA;
const LONGEST_HEADER: usize = 14;

/// One direction of a tunnel.
pub(super) struct Frames {
    /// The opcode that is no activity in this direction.
    heartbeat: u8,
    header: Vec<u8>,
    payload_left: u64,
    in_heartbeat: bool,
}

impl Frames {
    pub(super) fn of_app() -> Self {
        Self::new(PING)
    }

    /// A visitor's own ping counts: only an app that is awake can answer it.
    pub(super) fn of_visitor() -> Self {
        Self::new(PONG)
    }

    fn new(heartbeat: u8) -> Self {
        Self { heartbeat, header: Vec::with_capacity(LONGEST_HEADER), payload_left: 0, in_heartbeat: false }
    }

    /// Takes the stream's next bytes, and returns whether any of them belongs to more than a heartbeat.
    pub(super) fn has_activity(&mut self, mut bytes: &[u8]) -> bool {
        let mut activity = false;
        while let Some((&first, rest)) = bytes.split_first() {
            if self.payload_left > 0 {
                let skipped = bytes.len().min(usize::try_from(self.payload_left).unwrap_or(usize::MAX));
                (self.payload_left, bytes) = (self.payload_left - skipped as u64, &bytes[skipped..]);
            } else {
                self.header.push(first);
                self.in_heartbeat = self.header[0] & 0x0F == self.heartbeat;
                if let Some(length) = payload_length(&self.header) {
                    self.payload_left = length;
                    self.header.clear();
                }
                bytes = rest;
            }
            activity |= !self.in_heartbeat;
        }
        activity
    }
}

/// `None` until the header is whole.
fn payload_length(header: &[u8]) -> Option<u64> {
    let [_, second, rest @ ..] = header else { return None };
    let rest = rest.get(..rest.len().checked_sub(if second & 0x80 == 0 { 0 } else { 4 })?)?;
    match second & 0x7F {
        126 => Some(u16::from_be_bytes(rest.try_into().ok()?).into()),
        127 => Some(u64::from_be_bytes(rest.try_into().ok()?)),
        short => Some(short.into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frame(opcode: u8, masked: bool, length: u32) -> Vec<u8> {
        let mask_bit = u8::from(masked) << 7;
        let size = match (u8::try_from(length), u16::try_from(length)) {
            (Ok(short @ ..126), _) => vec![mask_bit | short],
            (_, Ok(medium)) => [&[mask_bit | 126][..], &medium.to_be_bytes()].concat(),
            _ => [&[mask_bit | 127][..], &u64::from(length).to_be_bytes()].concat(),
        };
        // The payload looks like pings, so that losing the place shows.
        [vec![0x80 | opcode], size, vec![0x89; usize::from(masked) * 4 + length as usize]].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_heartbeats_go_unnoticed_however_the_bytes_are_cut(
            sent in prop::collection::vec((prop::sample::select(vec![1, 2, PING, PONG]), any::<bool>(), prop_oneof![0..200_u32, 65_530..65_540_u32]), 1..8),
            piece in 1..5000_usize,
        ) {
            let mut bytes = Vec::new();
            for (opcode, masked, length) in sent {
                bytes.extend(frame(opcode, masked, length).into_iter().map(|byte| (byte, opcode != PING)));
            }
            let mut frames = Frames::of_app();
            for chunk in bytes.chunks(piece) {
                let (chunk, is_message): (Vec<u8>, Vec<bool>) = chunk.iter().copied().unzip();
                prop_assert_eq!(frames.has_activity(&chunk), is_message.contains(&true));
            }
        }
    }
}
