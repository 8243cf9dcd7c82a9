//! Translates each WGSL file of a folder to Metal and HLSL with naga, as wgpu does on macOS and
//! Windows. Apple's and Microsoft's compilers do not see the results.
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use std::error::Error;

fn translate(source: &str) -> Result<(), Box<dyn Error>> {
    let module = naga::front::wgsl::parse_str(source).map_err(|e| e.emit_to_string(source))?;
    let offered =
        Capabilities::default() | Capabilities::SHADER_FLOAT16_IN_FLOAT32 | Capabilities::SUBGROUP;
    let info = Validator::new(ValidationFlags::all(), offered)
        .validate(&module)
        .map_err(|e| e.emit_to_string(source))?;

    // That of macOS 13, the oldest that the library is compiled for.
    let metal = msl::Options { lang_version: (3, 0), ..Default::default() };
    let (_, translated) = msl::write_string(&module, &info, &metal, &Default::default())?;
    for entry_point in translated.entry_point_names {
        entry_point?;
    }

    // The first with subgroups.
    let direct3d = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
    let mut text = String::new();
    let reflection =
        hlsl::Writer::new(&mut text, &direct3d, &Default::default()).write(&module, &info, None)?;
    for entry_point in reflection.entry_point_names {
        entry_point?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args().nth(1).ok_or("usage: translate FOLDER")?;
    let (mut all, mut failed) = (0, 0);
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        all += 1;
        if let Err(error) = translate(&std::fs::read_to_string(&path)?) {
            eprintln!("{}: {error}", path.display());
            failed += 1;
        }
    }
    println!("{} of {all} shaders were translated", all - failed);
    if all == 0 || failed > 0 {
        std::process::exit(1);
    }
    Ok(())
}
