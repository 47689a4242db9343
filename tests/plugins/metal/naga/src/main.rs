//! Translates each WGSL file among the arguments to a Metal file beside it, for an M1 on macOS 12.

use naga::back::msl;
use naga::valid::{ValidationFlags, Validator};
use naga::AddressSpace;
use std::{env, error::Error, fs, path::Path, process::ExitCode};

const LANGUAGE_VERSION: (u8, u8) = (2, 4);
// Lavapipe does not hold a kernel to this. Metal counts each variable in units of 16 bytes.
const THREADGROUP_BYTES: u32 = 32_768;

fn translate(path: &Path) -> Result<(), Box<dyn Error>> {
    let source = fs::read_to_string(path)?;
    let module = naga::front::wgsl::parse_str(&source).map_err(|it| it.emit_to_string(&source))?;
    let info = Validator::new(ValidationFlags::all(), msl::supported_capabilities())
        .validate(&module)
        .map_err(|it| it.emit_to_string(&source))?;

    let shared: u32 = (module.global_variables.iter())
        .filter(|(_, it)| it.space == AddressSpace::WorkGroup)
        .map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx()).next_multiple_of(16))
        .sum();
    if shared > THREADGROUP_BYTES {
        return Err(format!("it takes {shared} bytes of threadgroup memory").into());
    }

    let options = msl::Options {
        lang_version: LANGUAGE_VERSION,
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let (metal, made) = msl::write_string(&module, &info, &options, &Default::default())?;
    made.entry_point_names.into_iter().next().ok_or("it has no entry point")??;
    Ok(fs::write(path.with_extension("metal"), metal)?)
}

fn main() -> ExitCode {
    let mut status = ExitCode::SUCCESS;
    for path in env::args().skip(1) {
        if let Err(error) = translate(Path::new(&path)) {
            eprintln!("{path}: {error}");
            status = ExitCode::FAILURE;
        }
    }
    status
}
