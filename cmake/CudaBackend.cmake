# libtessera_cuda, which libtessera loads on first use of a GPU.
