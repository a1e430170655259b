# Stands in for a registry module. Its connection has no bastion setting, and its callers can't add one.

variable "host" { type = string }
variable "port" { type = number }
variable "user" { type = string }

variable "private_key" {
  type      = string
  sensitive = true
}

resource "terraform_data" "deploy" {
  connection {
    host        = var.host
    port        = var.port
    user        = var.user
    private_key = var.private_key
    agent       = false
    script_path = abspath(".hosts/app/deploy-%RAND%.sh")
  }

  provisioner "remote-exec" {
    inline = ["echo hello from $HOST_NAME"]
  }
}
