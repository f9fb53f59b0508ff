#pragma once

namespace tessera::detail {

/// If standard input, output or error is closed, the next file to be opened takes its descriptor and receives whatever
/// is printed. This occupies such descriptors with ones on which reading or writing still fails.
void reserve_standard_streams();

}  // namespace tessera::detail
