! The derivatives of a field on spectral elements along two axes, checked against matmul.
program spectral
  use, intrinsic :: iso_c_binding
  use gemmgen_blas
  implicit none
  integer, parameter :: n = 8, planes = 500
  real(c_double), target :: d(n, n), u(n, n, planes), ur(n, n, planes), us(n, n, planes)
  real(c_double) :: error
  integer :: p, status

  call random_number(d)
  call random_number(u)

  ! A stride of 0 shares d among all planes.
  status = gemmgen_dgemm_batch_strided(GEMMGEN_COL_MAJOR, GEMMGEN_NO_TRANS, GEMMGEN_NO_TRANS, &
    n, n, n, 1d0, d, n, 0, u, n, n * n, 0d0, ur, n, n * n, planes)
  if (status /= 0) error stop "the strided call was refused"

  ! One group, given by addresses.
  status = gemmgen_dgemm_batch(GEMMGEN_COL_MAJOR, [GEMMGEN_NO_TRANS], [GEMMGEN_TRANS], &
    [n], [n], [n], [1d0], [(c_loc(u(1, 1, p)), p = 1, planes)], [n], &
    [(c_loc(d), p = 1, planes)], [n], [0d0], [(c_loc(us(1, 1, p)), p = 1, planes)], [n], 1, [planes])
  if (status /= 0) error stop "the call of groups was refused"

  error = 0
  do p = 1, planes
    error = error + sum(abs(ur(:, :, p) - matmul(d, u(:, :, p))))
    error = error + sum(abs(us(:, :, p) - matmul(u(:, :, p), transpose(d))))
  end do
  if (.not. error < 1d-9) error stop "the results differ"
  print "(a)", "both derivatives match"
end program
