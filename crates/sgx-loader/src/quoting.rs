//! Intel's quoting enclave. Its library is opened only for `init`, so a running node does not need it.

use anyhow::{Context, Result, ensure};
use libloading::Library;
use sgx_types::{sgx_report_t, sgx_target_info_t};

const LIBRARY: &str = "libsgx_dcap_ql.so.1";
const MAX_QUOTE_BYTES: u32 = 64 << 10;

pub struct QuotingEnclave(Library);

impl QuotingEnclave {
    pub fn open() -> Result<Self> {
        // SAFETY: Intel's library has no requirement on its loader, and its initializers only set up its own state.
        let library = unsafe { Library::new(LIBRARY) };
        library.map(Self).with_context(|| format!("cannot open {LIBRARY}, which makes quotes; install libsgx-dcap-ql"))
    }

    /// What our enclave has to address its report to.
    pub fn target(&self) -> Result<Vec<u8>> {
        let mut target = sgx_target_info_t::default();
        // SAFETY: this is the function's type in `sgx_dcap_ql_wrapper.h`, and `target` is a live value of its argument.
        let status = unsafe {
            self.0.get::<unsafe extern "C" fn(*mut sgx_target_info_t) -> u32>(b"sgx_qe_get_target_info")?(
                &raw mut target,
            )
        };
        check(status)?;
        // SAFETY: the structure has no padding, so each of its bytes is initialized.
        Ok(unsafe { std::slice::from_raw_parts((&raw const target).cast::<u8>(), size_of_val(&target)) }.to_vec())
    }

    pub fn quote(&self, report: &[u8]) -> Result<Vec<u8>> {
        ensure!(report.len() == size_of::<sgx_report_t>(), "the enclave's report has the wrong size");
        // SAFETY: the size is right, and the structure is plain integers, so any bytes are a valid value.
        let (report, mut size) = (unsafe { report.as_ptr().cast::<sgx_report_t>().read_unaligned() }, 0);
        // SAFETY: this is the function's type in the same header, and `size` is live.
        check(unsafe {
            self.0.get::<unsafe extern "C" fn(*mut u32) -> u32>(b"sgx_qe_get_quote_size")?(&raw mut size)
        })?;
        ensure!(size <= MAX_QUOTE_BYTES, "a quote of {size} bytes is over the limit of {MAX_QUOTE_BYTES}");
        let mut quote = vec![0; size as usize];
        type GetQuote = unsafe extern "C" fn(*const sgx_report_t, u32, *mut u8) -> u32;
        // SAFETY: likewise, and `quote` has the `size` bytes that the library asked for.
        check(unsafe { self.0.get::<GetQuote>(b"sgx_qe_get_quote")?(&raw const report, size, quote.as_mut_ptr()) })?;
        Ok(quote)
    }
}

fn check(status: u32) -> Result<()> {
    ensure!(
        status == 0,
        "the quoting enclave gave error {status:#x}; check that this user is in the group sgx_prv, and that \
         /etc/sgx_default_qcnl.conf names a certificate service that knows this platform"
    );
    Ok(())
}
