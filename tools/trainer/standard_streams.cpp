#include "tools/trainer/standard_streams.h"

#include <fcntl.h>
#include <unistd.h>

namespace tessera::detail {

void reserve_standard_streams() {
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) >= 0) continue;
    // `open` takes the lowest free descriptor.
    const int opened = open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
    if (opened > STDERR_FILENO) close(opened);
  }
}

}  // namespace tessera::detail
