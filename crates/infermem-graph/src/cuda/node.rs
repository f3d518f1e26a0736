//! A launch in the device's terms.

use infermem_device::cuda::{INLINE_ARGS, Kernel, KernelArg, KernelCall, Node};
use infermem_device::{Error, Result};

use crate::{Arg, Dims, Launch, MAX_ARGS, Scalar, Work};

/// The executor refuses such launches itself, so this is for those who call the back end directly.
pub(super) const MALFORMED: Error =
    Error::Unsupported { operation: "a launch whose arguments do not suit its work" };

const _: () = assert!(MAX_ARGS <= INLINE_ARGS, "replay would allocate");

/// Lends `launch` to `work` as a node. This allocates nothing.
pub(super) fn with_node<R>(
    launch: &Launch<Kernel>,
    work: impl FnOnce(Node<'_>) -> Result<R>,
) -> Result<R> {
    match (launch.work(), launch.args()) {
        (Work::Kernel(kernel), args) => {
            let mut room = [KernelArg::Bytes(&[]); MAX_ARGS];
            let lent = room.get_mut(..args.len()).ok_or(MALFORMED)?;
            for (lent, arg) in lent.iter_mut().zip(args) {
                *lent = kernel_arg(arg)?;
            }
            let Dims { grid, block, shared_memory_bytes } = launch.dims();
            let call = KernelCall::new(kernel, grid, block, lent);
            work(Node::Kernel(call.with_shared_memory_bytes(shared_memory_bytes)))
        }
        // An update may have given a longer buffer.
        (&Work::Copy { len_bytes }, [Arg::Buffer(src, _), Arg::Buffer(dst, _)]) => {
            work(Node::Copy { src: &src.slice(..len_bytes)?, dst })
        }
        (&Work::Memset { len_bytes }, [Arg::Buffer(dst, _), Arg::Scalar(Scalar::U8(value))]) => {
            work(Node::Memset { dst: &dst.slice(..len_bytes)?, value: *value })
        }
        _ => Err(MALFORMED),
    }
}

fn kernel_arg(arg: &Arg) -> Result<KernelArg<'_>> {
    match arg {
        Arg::Buffer(buffer, access) => Ok(KernelArg::Buffer(buffer, *access)),
        Arg::Scalar(scalar) => Ok(KernelArg::Bytes(scalar.as_bytes())),
        Arg::Bytes(bytes) => Ok(KernelArg::Bytes(bytes)),
        Arg::Intermediate(..) => Err(MALFORMED),
    }
}
