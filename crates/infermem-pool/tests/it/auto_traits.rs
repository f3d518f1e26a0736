//! What every public type promises. These are checked as they compile.

fn is_shareable<T: Send + Sync + std::fmt::Debug>() {}

fn is_error<T: std::error::Error + Send + Sync + 'static>() {}

#[test]
fn public_types_are_send_sync_and_debug() {
    use infermem_pool::*;

    is_shareable::<BlockSpec>();
    is_shareable::<MemoryPool>();
    is_shareable::<PrivateBlock>();
    is_shareable::<PublicBlock>();
    is_shareable::<TensorBlock>();
    is_shareable::<caching::Arena>();
    is_shareable::<caching::CachingAllocator>();
    is_shareable::<caching::CachingAllocatorBuilder>();
    is_shareable::<caching::Corruption>();
    is_shareable::<caching::Footprint>();
    is_shareable::<caching::Routing>();
    is_shareable::<caching::Snapshot>();
    is_shareable::<caching::Stats>();
    is_shareable::<chunk::Chunk>();
    is_shareable::<chunk::Fetcher>();
    is_shareable::<chunk::FetcherBuilder>();
    is_shareable::<chunk::Stats>();
    is_shareable::<chunk::TensorId>();
    is_shareable::<offset::OffsetAllocator>();
    is_shareable::<offset::Span>();
    is_error::<Error>();
    is_error::<ForeignBlock>();
    is_error::<caching::Error>();
    is_error::<chunk::Error>();
    is_error::<offset::Error>();
    is_error::<offset::ForeignSpan>();
}
