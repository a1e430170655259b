# Save this as jumpd.pkr.hcl, and run:
#
#   $run packer build .
#
# `run` sets the variables below. Without it they are null, and the same code works without jumpd.
#
# In each source block:
#
#   ssh_bastion_host             = var.jumpd_host
#   ssh_bastion_port             = var.jumpd_port
#   ssh_bastion_username         = var.jumpd_user
#   ssh_bastion_private_key_file = var.jumpd_private_key_file
#
# To use a running `jumpd serve` instead:
#
#   export PKR_VAR_jumpd_host=$host PKR_VAR_jumpd_port=$port PKR_VAR_jumpd_user=$user
#   export PKR_VAR_jumpd_private_key_file=$key_file

variable "jumpd_host" {
  type    = string
  default = null
}

variable "jumpd_port" {
  type    = number
  default = null
}

variable "jumpd_user" {
  type    = string
  default = null
}

variable "jumpd_private_key_file" {
  type    = string
  default = null
}
