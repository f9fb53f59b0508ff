#!/usr/bin/env bash
# Open MPI's launcher as tests need it: on loopback and shared memory only, with more ranks than cores, also as root.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMP_WAIT_POLICY=passive
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_mpi_yield_when_idle=1
# Containers forbid reading another process's memory, and may have no ssh, which one host does not need.
export OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_plm_rsh_agent=false
# Open MPI leaks in plugins that it unloads, so no suppression can name them.
export LSAN_OPTIONS=detect_leaks=0
exec "${MPIEXEC:-mpirun}" --oversubscribe --bind-to none "$@"
