//! The kinds of fault, and the points in a run at which they are injected.

use std::fmt;

use clap::ValueEnum;
use handover_common::hash::sha256_hex;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    /// The controller is killed, and the write is not made.
    KillBefore,
    /// The write is made, and the controller is killed before it gets the reply.
    KillAfter,
    /// The write is made, and the connection breaks.
    LostReply,
    /// The write is answered with 409.
    #[value(name = "write-409")]
    Write409,
    /// The write is answered with 429.
    #[value(name = "write-429")]
    Write429,
    /// The write is answered with 500.
    #[value(name = "write-500")]
    Write500,
    /// The apiserver refuses this kind of write with 403, for half a minute.
    RefusedWrites,
    /// From the write on, the apiserver answers all but the Lease's requests with 429 and a long Retry-After.
    Throttled,
    /// Admission undoes the patch: it is answered with 200, and the object is as it was.
    UndoneWrite,
    /// The write is neither made nor answered.
    HungWrite,
    /// From the write on, each watch is delayed by some seconds, each by a different amount.
    DelayedWatch,
    /// At the write, each watch repeats its old events, and stalls half way through them for some seconds.
    RewoundWatch,
    /// From the write on, each watch loses its events, and then ends with 410 Gone.
    #[value(name = "watch-410")]
    Watch410,
    /// While the write is on its way, objects are deleted and created again under their names.
    Recreated,
    /// While the write is on its way, the apiserver is killed and started again.
    ApiserverRestart,
    /// The leader freezes at the write, and wakes when its successor has finished the scenario.
    FrozenLeader,
    /// The read is answered with 429.
    #[value(name = "read-429")]
    Read429,
    /// The read is answered with 500.
    #[value(name = "read-500")]
    Read500,
    /// The apiserver refuses this kind of read with 403, for half a minute.
    RefusedReads,
    /// The list, or other reply, breaks off half way.
    BrokenRead,
    /// The read is never answered.
    HungRead,
}

impl Kind {
    pub fn affects_reads(self) -> bool {
        matches!(self, Self::Read429 | Self::Read500 | Self::RefusedReads | Self::BrokenRead | Self::HungRead)
    }

    pub fn lasts(self) -> bool {
        matches!(self, Self::RefusedWrites | Self::RefusedReads)
    }

    pub fn affects_watches(self) -> bool {
        matches!(self, Self::DelayedWatch | Self::RewoundWatch | Self::Watch410)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| out.pad(value.get_name()))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum InjectionPoint {
    /// The write of this number, from 1, or the first after it at which the fault can be injected.
    Write(usize),
    /// The reads that have this label.
    Read(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    pub kind: Kind,
    pub point: InjectionPoint,
    pub seed: u64,
}

impl Fault {
    /// A pseudo-random number that depends only on the fault, its seed and `purpose`.
    pub fn draw(&self, purpose: &str) -> usize {
        draw(self.seed, &format!("{} {:?} {purpose}", self.kind, self.point))
    }
}

/// A pseudo-random number that is the same on every machine, and does not depend on earlier draws.
pub fn draw(seed: u64, purpose: &str) -> usize {
    usize::from_str_radix(&sha256_hex(format!("{seed} {purpose}"))[..7], 16).unwrap_or_default()
}

/// As the flags that select it.
impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.point {
            InjectionPoint::Write(number) => {
                write!(out, "--fault {} --writes {number} --seed {}", self.kind, self.seed)
            }
            InjectionPoint::Read(label) => write!(out, "--fault {} --read {label}", self.kind),
        }
    }
}
