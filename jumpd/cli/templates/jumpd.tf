# Save this as jumpd.tf (Terraform 1.10, OpenTofu 1.11 or later), and run:
#
#   $run terraform apply
#
# `run` sets the variables below. Without it they are null, and the same code works without jumpd.
# They are ephemeral, so a saved plan holds no key and no stale port.
#
# In each connection block:
#
#   connection {
#     host                = aws_instance.app.private_ip
#     user                = "ubuntu"
#     private_key         = var.app_key
#     bastion_host        = var.jumpd_host
#     bastion_port        = var.jumpd_port
#     bastion_user        = var.jumpd_user
#     bastion_private_key = var.jumpd_private_key
#     bastion_certificate = var.jumpd_certificate
#   }
#
# The last line matters only where the block has a certificate. Without it, Terraform pairs that
# certificate with jumpd's key, fails, and prints the key.
#
# To keep your own bastion when jumpd is absent, write coalesce(var.jumpd_host, "bastion.example.com"),
# and so on for the others. For a bastion that this apply makes, set bastion_user to
# "via=ubuntu@${aws_instance.bastion.public_ip}".
#
# If you set host_key: before 1.16, Terraform checks the bastion against it too, and ignores
# bastion_host_key. So append jumpd's key:
#
#     host_key = "${trimspace(var.app_host_key)}${local.jumpd_known_host}"
#
# Terraform 1.10 to 1.12.0 looks only at the first key of each type, so that fails if the target's key is
# Ed25519, as jumpd's is. This form works there, and in later versions too. 22 is the target's port:
#
#     host_key = "${format(local.jumpd_known_host_first, 22)}${trimspace(var.app_host_key)}"
#
# Prefer `run` on a shared machine. Its port and key are private to one command, while any user
# could take a fixed port before your daemon does. To use a running `jumpd serve` instead:
#
#   export TF_VAR_jumpd_host=$host TF_VAR_jumpd_port=$port TF_VAR_jumpd_user=$user
#   export TF_VAR_jumpd_private_key="$(cat $key_file)"
#   export TF_VAR_jumpd_certificate="$(cat $certificate_file)"
#   export TF_VAR_jumpd_host_key="$(cut -d' ' -f1,2 $host_key_file)"

variable "jumpd_host" {
  type      = string
  default   = null
  ephemeral = true
}

variable "jumpd_port" {
  type      = number
  default   = null
  ephemeral = true
}

variable "jumpd_user" {
  type      = string
  default   = null
  ephemeral = true
}

# Not marked sensitive: Terraform would then hide all of a provisioner's output.
variable "jumpd_private_key" {
  type      = string
  default   = null
  ephemeral = true
}

variable "jumpd_certificate" {
  type      = string
  default   = null
  ephemeral = true
}

variable "jumpd_host_key" {
  type      = string
  default   = null
  ephemeral = true
}

locals {
  jumpd_known_host = var.jumpd_host_key == null ? "" : "\n[${var.jumpd_host}]:${var.jumpd_port} ${var.jumpd_host_key}"

  # Terraform files host_key's first line under both hosts, so that line is a filler of a type that
  # neither uses. It is not a valid Ed25519 point, so no signature can match it.
  jumpd_filler           = "sk-ssh-ed25519@openssh.com AAAAGnNrLXNzaC1lZDI1NTE5QG9wZW5zc2guY29tAAAAIEEgZmlsbGVyIHRoYXQgaXMgbm8gY3VydmUgcG9pbnQuAAAABHNzaDo="
  jumpd_known_host_first = "${local.jumpd_filler}${local.jumpd_known_host}\n@cert-authority [*]:%d "
}
