/// A buffer that is about to be made.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The tensor that it is for.
    pub name: &'a str,
    /// Its size.
    pub bytes: usize,
    /// The size of those before it.
    pub done: u64,
    /// The size of all.
    pub total: u64,
}
