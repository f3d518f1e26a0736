//! A driver, a context, and then the hooks, with a handler that records what it sees.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use infermem_cudasim::Sim;
use infermem_hooks::{
    AllocEvent, AllocEventFilter, AllocEventKind, Hooks, MemoryType, Registration,
};
use libloading::Library;

pub const MIB: usize = 1 << 20;

/// Calls a function by name, through `dlsym`, and gives its status.
macro_rules! status {
    ($library:expr, $name:expr $(, $argument:expr)*) => {
        $crate::rig::call(&$library, $name, &[$($crate::rig::Word::word($argument)),*])
    };
}

/// As `status!`, for a call that must succeed.
macro_rules! ok {
    ($library:expr, $name:expr $(, $argument:expr)*) => {
        assert_eq!(status!($library, $name $(, $argument)*), 0, "{}", $name)
    };
}

/// An argument that travels in an integer register.
pub trait Word {
    fn word(self) -> usize;
}

impl Word for usize {
    fn word(self) -> usize {
        self
    }
}

impl<T> Word for &mut T {
    fn word(self) -> usize {
        std::ptr::from_mut(self) as usize
    }
}

pub fn call(library: &Library, name: &str, arguments: &[usize]) -> i32 {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> i32;
    let [a, b, c, d, e, f] = std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    // SAFETY: on x86-64 a function ignores the registers that it has no parameter for, and the
    // tests pass what `cuda.h` asks for.
    unsafe { library.get::<Function>(name).unwrap()(a, b, c, d, e, f) }
}

pub type Seen = (AllocEventKind, usize, usize, MemoryType);

pub type AllocFunction = unsafe extern "C" fn(*mut usize, usize) -> i32;

/// `cuMemAlloc` as `cuGetProcAddress` gave it before the hooks were first installed.
pub static EARLY_ALLOC: OnceLock<AllocFunction> = OnceLock::new();

pub struct Rig {
    pub driver: Arc<Library>,
    pub context: usize,
    pub hooks: Hooks,
    events: Arc<Mutex<Vec<AllocEvent>>>,
    handler: Option<Registration>,
    pub sim: Option<Sim>,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn new() -> Self {
        // Handlers see the whole process, so the tests take turns.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let is_real = std::env::var_os("INFERMEM_GPU").is_some_and(|value| value == "1");
        let sim = (!is_real).then(|| Sim::start(1));
        // SAFETY: the driver's initialisers are harmless.
        let driver = Arc::new(unsafe { Library::new("libcuda.so.1") }.unwrap());
        ok!(driver, "cuInit", 0);
        let context = create_context(&driver);
        EARLY_ALLOC.get_or_init(|| {
            let (name, mut function) = (c"cuMemAlloc".as_ptr() as usize, None::<AllocFunction>);
            ok!(driver, "cuGetProcAddress_v2", name, &mut function, 12000, 0, 0);
            function.unwrap()
        });

        let hooks = infermem_hooks::install().unwrap();
        let events = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&events);
        let record = move |event: &AllocEvent| log.lock().unwrap().push(event.clone());
        let handler = Some(hooks.register(AllocEventFilter::Both, 0, record));
        Self { driver, context, hooks, events, handler, sim, _turn }
    }

    /// The events since this or `seen` was last called.
    pub fn events(&self) -> Vec<AllocEvent> {
        std::mem::take(&mut self.events.lock().unwrap())
    }

    pub fn seen(&self) -> Vec<Seen> {
        let plain = |e: AllocEvent| (e.kind, e.address, e.size_bytes, e.memory_type);
        self.events().into_iter().map(plain).collect()
    }

    pub fn alloc(&self, size_bytes: usize) -> usize {
        alloc(&self.driver, size_bytes)
    }

    pub fn free(&self, address: usize) {
        ok!(self.driver, "cuMemFree_v2", address);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.handler = None;
        status!(self.driver, "cuCtxDestroy_v2", self.context);
    }
}

pub fn create_context(driver: &Library) -> usize {
    let (mut device, mut context) = (0i32, 0usize);
    ok!(driver, "cuDeviceGet", &mut device, 0);
    ok!(driver, "cuCtxCreate_v2", &mut context, 0, device as usize);
    context
}

pub fn alloc(driver: &Library, size_bytes: usize) -> usize {
    let mut address = 0usize;
    ok!(driver, "cuMemAlloc_v2", &mut address, size_bytes);
    address
}
