//! Finds how many images' PCR values fit Trustee's limit on a request.

use crate::trustee::values::{Image, Values, needed_bytes};

/// How many predictions are combined before their size is first checked.
const FIRST_STEP: usize = 256;

/// An image that has values to publish.
pub struct ImageCandidate {
    pub name: String,
    pub image: Image,
    /// Whether nodes may be running it already.
    pub is_published: bool,
}

/// The values of as many of the first images as fit.
pub struct Fitted {
    pub images: usize,
    pub values: Values,
    pub combinations: usize,
    /// The largest request for all the images that were tried, whether it fits or not.
    pub needed_bytes: usize,
}

/// `combine` gives the values of some images, and the number of their combinations.
pub fn fit(all: &[ImageCandidate], limit: usize, combine: fn(&[ImageCandidate]) -> (Values, usize)) -> Fitted {
    let first = |images: usize| {
        let (values, combinations) = combine(&all[..images]);
        Fitted { images, needed_bytes: largest_request(&values), values, combinations }
    };
    // Combinations grow with the square of the predictions, so many of them are taken in steps until they do not fit.
    let (mut tried, mut taken, mut step) = (0, 0, FIRST_STEP);
    loop {
        while let Some(next) = all.get(tried).filter(|_| taken < step) {
            (tried, taken) = (tried + 1, taken + next.image.predictions.len());
        }
        let fitted = first(tried);
        if fitted.needed_bytes > limit {
            let fitting = Vec::from_iter(1..tried).partition_point(|count| first(*count).needed_bytes <= limit);
            return Fitted { needed_bytes: fitted.needed_bytes, ..first(fitting) };
        }
        if tried == all.len() {
            return fitted;
        }
        step = taken * 2;
    }
}

fn largest_request(values: &Values) -> usize {
    values.iter().map(|(name, value)| needed_bytes(name, value.len())).max().unwrap_or(0)
}
