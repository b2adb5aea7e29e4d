//! OpenStack's identity service, which keeps the credentials and the record of who owns each.

mod client;
mod error;
mod owner;
mod reply;
mod session;

pub use self::{
    client::Keystone,
    error::Error,
    owner::{Owned, Owner, Ownership},
    session::{Endpoint, Issued, Session},
};
